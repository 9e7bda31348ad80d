"""Hermes and Qwen2.5: JSON calls between tags."""

from deployments.families.base import Family

FAMILY = Family(
    name="hermes",
    clues=("<tool_call>",),
    model_types=("qwen2", "qwen2_moe"),
    end_tokens=("<|im_end|>", "<|endoftext|>"),
    markers=("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
)
