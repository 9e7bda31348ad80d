"""Kimi K2, K2-Thinking and K2.5."""

from deployments.families.base import Family

FAMILY = Family(
    name="kimi_k2",
    clues=("<|im_middle|>", "<|im_assistant|>"),
    model_types=("kimi_k2", "kimi_k25"),
    end_tokens=("<|im_end|>", "[EOS]"),
    reasoning=("<think>", "</think>"),
    markers=(
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        "<|tool_call_begin|>",
        "<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
    ),
)
