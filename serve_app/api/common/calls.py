"""What the APIs share in reading tools and past calls."""

import json
from contextlib import suppress
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.json_text import check_depth, read_json
from deployments.contracts.request import Constraints, Message


def _arguments_text(arguments: Any) -> Any:
    if isinstance(arguments, dict):
        check_depth(arguments)
        return json.dumps(arguments, ensure_ascii=False)
    return arguments


def _object_or_broken(arguments: str) -> str:
    """Requires a JSON object, but lets invalid JSON pass, so that a call that was cut off does not fail later turns."""
    value: Any = {}
    with suppress(ValueError):
        value = read_json(arguments)
    if value is None or not arguments.strip():
        return "{}"
    if not isinstance(value, dict):
        raise ValueError("it must be a JSON object")
    return arguments


Arguments = Annotated[str, BeforeValidator(_arguments_text), AfterValidator(_object_or_broken)]


def schema_or_empty(parameters: dict[str, Any] | None) -> dict[str, Any]:
    return parameters or {"type": "object", "properties": {}}


def object_schema(required: list[str], /, **properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required}


def text_schema(description: str) -> dict[str, Any]:
    return {"type": "string", "description": description}


def unavailable_note(name: str) -> Message:
    """What the model is told when a request forces a hosted tool that this server does not have."""
    return Message("system", f"The tool {name} is not available on this server. Say so, and do not make up its result.")


def check_choice(constraints: Constraints, offered: list[str]) -> Constraints:
    if unknown := [name for name in constraints.allowed_tools or () if name not in offered]:
        raise InvalidRequest(f"`tool_choice` names {unknown[0][:100]!r}, which is not in `tools`.", "tool_choice")
    if constraints.must_call and not (offered if constraints.allowed_tools is None else constraints.allowed_tools):
        raise InvalidRequest("`tool_choice` requires a call, but there are no `tools` to call.", "tool_choice")
    return constraints
