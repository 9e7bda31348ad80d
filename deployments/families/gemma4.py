r"""Gemma 4. After its calls the model writes the opener of a tool's result, which ends the reply.

<|channel>thought\nTHOUGHT<channel|><|tool_call>call:f{a:<|"|>x<|"|>,n:1}<tool_call|>
"""

from deployments.families.base import Family, Reasoning
from deployments.families.calls import BareArguments, Calls

FAMILY = Family(
    name="gemma4",
    clues=("<|turn>", "<turn|>"),
    model_types=("gemma4",),
    end_tokens=("<turn|>", "<|tool_response>", "<eos>"),
    turn_tokens=("<bos>", "<|turn>", "<tool_response|>"),
    call_tokens=("<|tool_call>", "<tool_call|>", '<|"|>'),
    reasoning=Reasoning("<|channel>", "<channel|>", label="thought"),
    calls=Calls(opening=("<|tool_call>", "call:"), arguments=BareArguments('<|"|>'), closing=("<tool_call|>",)),
    property_orders={"dictsort": "alphabetical"},
)
