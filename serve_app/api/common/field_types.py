"""The types of request fields that every API has."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Truncation
from serve_app.http.body import JsonObject

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template")


def _not_reserved(variables: dict[str, Any]) -> dict[str, Any]:
    for name in variables.keys() & _RESERVED_VARIABLES:
        raise ValueError(f"it cannot set `{name}`")
    return variables


StopString = Annotated[str, Field(min_length=1, max_length=4096)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
TemplateVariables = Annotated[JsonObject, AfterValidator(_not_reserved)]
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
]


def truncation_of(tokens: int | None, side: Literal["left", "right"]) -> Truncation | None:
    """From `truncate_prompt_tokens`, in which -1 stands for the whole window."""
    if tokens == 0:
        raise InvalidRequest("`truncate_prompt_tokens` must be positive, or -1.", "truncate_prompt_tokens")
    return None if tokens is None else Truncation(None if tokens == -1 else tokens, side)
