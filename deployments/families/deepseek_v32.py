"""DeepSeek V3.2: calls in DSML tags."""

from dataclasses import replace

from deployments.families import deepseek_v31

FAMILY = replace(
    deepseek_v31.FAMILY,
    name="deepseek_v32",
    clues=("<｜Assistant｜>", "｜DSML｜", "invoke name="),
    model_types=("deepseek_v32",),
)
