"""Llama 3.1 to 3.3."""

from deployments.families.base import Family

FAMILY = Family(
    name="llama3",
    clues=("<|start_header_id|>", "<|eot_id|>"),
    end_tokens=("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    markers=("<|python_tag|>",),
)
