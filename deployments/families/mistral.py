"""Mistral and Ministral.

Ministral 3:    [THINK]THOUGHT[/THINK][TOOL_CALLS]f[ARGS]{"a": "x"}
Small 3.2:      [TOOL_CALLS]f[CALL_ID]abc123XYZ[ARGS]{"a": "x"}
7B v0.3, Nemo:  [TOOL_CALLS][{"name": "f", "arguments": {"a": "x"}, "id": "abc123XYZ"}]
"""

from deployments.families.base import Family, Reasoning
from deployments.families.calls import Calls, Envelope

_LISTED = Calls(
    section=(("[TOOL_CALLS]", " ", "["), ("]",)),
    opening=(),
    arguments=Envelope(with_id=True),
    separator=", ",
    ids="nine_characters",
)

FAMILY = Family(
    name="mistral",
    clues=("[INST]", "[TOOL_CALLS]"),
    end_tokens=("</s>",),
    turn_tokens=("<s>", "[INST]", "[/INST]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
    call_tokens=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    reasoning=Reasoning("[THINK]", "[/THINK]"),
    calls=Calls(opening=("[TOOL_CALLS]",), id_marker="[CALL_ID]", after_name=("[ARGS]",), ids="nine_characters"),
    call_variants={"[TOOL_CALLS][": _LISTED, "[TOOL_CALLS] [": _LISTED},
)
