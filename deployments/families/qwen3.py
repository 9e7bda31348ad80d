"""Qwen3: Hermes' calls, after reasoning."""

from dataclasses import replace

from deployments.families import hermes

FAMILY = replace(
    hermes.FAMILY,
    name="qwen3",
    clues=("<tool_call>", "<think>"),
    model_types=("qwen3", "qwen3_moe", "qwen3_next"),
    reasoning=("<think>", "</think>"),
)
