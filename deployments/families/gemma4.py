"""Gemma 4. After a call the model writes the opener of the tool's result, which ends the reply."""

from deployments.families.base import Family

FAMILY = Family(
    name="gemma4",
    clues=("<|turn>", "<turn|>"),
    model_types=("gemma4",),
    end_tokens=("<turn|>", "<|tool_response>", "<eos>"),
    reasoning=("<|channel>", "<channel|>"),
    markers=("<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'),
)
