"""Mistral and Ministral."""

from deployments.families.base import Family

FAMILY = Family(
    name="mistral",
    clues=("[INST]", "[TOOL_CALLS]"),
    end_tokens=("</s>",),
    reasoning=("[THINK]", "[/THINK]"),
    markers=("[INST]", "[/INST]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
)
