"""Qwen3-Coder and Qwen3.5: calls with a tag for each parameter."""

from dataclasses import replace

from deployments.families import qwen3

FAMILY = replace(
    qwen3.FAMILY,
    name="qwen3_coder",
    clues=("<tool_call>", "<function=", "<parameter="),
    model_types=("qwen3_5", "qwen3_5_moe"),
)
