"""DeepSeek R1 and its distills: arguments in a code fence."""

from dataclasses import replace

from deployments.families import deepseek_v31

FAMILY = replace(
    deepseek_v31.FAMILY,
    name="deepseek_r1",
    clues=("<｜Assistant｜>", "<｜tool▁sep｜>", "```json"),
    model_types=(),
)
