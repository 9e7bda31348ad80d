r"""Qwen3: Hermes' calls, after reasoning.

<think>\nTHOUGHT\n</think>\n\nANSWER
"""

from dataclasses import replace

from deployments.families import hermes
from deployments.families.base import THINK

FAMILY = replace(
    hermes.FAMILY,
    name="qwen3",
    clues=("<tool_call>", "<think>"),
    model_types=("qwen3", "qwen3_moe", "qwen3_next"),
    reasoning=THINK,
)
