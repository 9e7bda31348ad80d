r"""Hermes and Qwen2.5.

<tool_call>\n{"name": "f", "arguments": {"a": "x"}}\n</tool_call>
"""

from deployments.families.base import Family
from deployments.families.calls import Calls, Envelope

FAMILY = Family(
    name="hermes",
    clues=("<tool_call>",),
    model_types=("qwen2", "qwen2_moe"),
    end_tokens=("<|im_end|>", "<|endoftext|>"),
    turn_tokens=("<|im_start|>", "<tool_response>", "</tool_response>"),
    call_tokens=("<tool_call>", "</tool_call>"),
    calls=Calls(opening=("<tool_call>", "\n"), arguments=Envelope(), closing=("\n", "</tool_call>"), separator="\n"),
)
