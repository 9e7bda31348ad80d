r"""DeepSeek R1 and its distills: V3.1's section, with the arguments in a code fence.

<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{"a": "x"}\n```<｜tool▁call▁end｜>
"""

from dataclasses import replace

from deployments.families import deepseek_v31
from deployments.families.deepseek_v31 import CALL, CALL_END, SEPARATOR

FAMILY = replace(
    deepseek_v31.FAMILY,
    name="deepseek_r1",
    clues=("<｜Assistant｜>", SEPARATOR, "```json"),
    model_types=(),
    calls=replace(
        deepseek_v31.FAMILY.calls,
        opening=(CALL, "function", SEPARATOR),
        after_name=("\n", "```", "json", "\n"),
        closing=("\n", "```", CALL_END),
        separator="\n",
    ),
)
