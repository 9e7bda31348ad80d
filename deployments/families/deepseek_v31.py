"""DeepSeek V3.1. Its markers use U+FF5C and U+2581.

<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{"a": "x"}<｜tool▁call▁end｜><｜tool▁calls▁end｜>
"""

from deployments.families.base import THINK, Family
from deployments.families.calls import Calls

_SECTION, _SECTION_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL, SEPARATOR, CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"

FAMILY = Family(
    name="deepseek_v31",
    clues=("<｜Assistant｜>", SEPARATOR),
    model_types=("deepseek_v3",),
    end_tokens=("<｜end▁of▁sentence｜>",),
    turn_tokens=(
        *("<｜begin▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"),
        *("<｜tool▁outputs▁begin｜>", "<｜tool▁outputs▁end｜>", "<｜tool▁output▁begin｜>", "<｜tool▁output▁end｜>"),
    ),
    call_tokens=(_SECTION, _SECTION_END, CALL, SEPARATOR, CALL_END),
    reasoning=THINK,
    calls=Calls(section=((_SECTION,), (_SECTION_END,)), opening=(CALL,), after_name=(SEPARATOR,), closing=(CALL_END,)),
)
