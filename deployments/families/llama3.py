"""Llama 3.1 to 3.3. A call is the whole reply, unless `<|python_tag|>` announces it.

{"name": "f", "parameters": {"a": "x"}}
"""

from deployments.families.base import Family
from deployments.families.calls import Calls, Envelope

FAMILY = Family(
    name="llama3",
    clues=("<|start_header_id|>", "<|eot_id|>"),
    end_tokens=("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    turn_tokens=("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"),
    calls=Calls(opening=(), arguments=Envelope("parameters"), separator=None, announcers=("<|python_tag|>",)),
)
