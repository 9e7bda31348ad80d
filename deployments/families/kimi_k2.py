"""Kimi K2, K2-Thinking and K2.5. A call's id is the only place where its name appears.

<|tool_calls_section_begin|>
<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"a": "x"}<|tool_call_end|>
<|tool_calls_section_end|>
"""

from deployments.families.base import THINK, Family
from deployments.families.calls import Calls
from deployments.families.kimi_typescript import tool_variables

_SECTION, _SECTION_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_CALL, _ARGUMENTS, _CALL_END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"

FAMILY = Family(
    name="kimi_k2",
    clues=("<|im_middle|>", "<|im_assistant|>"),
    model_types=("kimi_k2", "kimi_k25"),
    end_tokens=("<|im_end|>", "[EOS]"),
    turn_tokens=("[BOS]", "[EOT]", "[PAD]", "<|im_user|>", "<|im_assistant|>", "<|im_system|>", "<|im_middle|>"),
    call_tokens=(_SECTION, _SECTION_END, _CALL, _ARGUMENTS, _CALL_END),
    reasoning=THINK,
    calls=Calls(
        section=((_SECTION,), (_SECTION_END,)),
        opening=(_CALL,),
        after_name=(_ARGUMENTS,),
        closing=(_CALL_END,),
        ids="in_name",
        aliases={
            _SECTION: ("<|tool_call_section_begin|>",),
            _SECTION_END: ("<|tool_call_section_end|>",),
            _CALL: ("<|func_start|>",),
            _ARGUMENTS: ("<|func_start|>",),
            _CALL_END: ("<|func_end|>",),
        },
    ),
    tool_variables=tool_variables,
    property_orders={"tools_ts_str": "required_first"},
)
