"""OpenAI's own tool types that the client runs. The model sees functions, and the client gets items of their own."""

import json
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from deployments.contracts.json_text import read_json
from deployments.contracts.request import Tool
from serve_app.api.common.calls import object_schema, text_schema
from serve_app.http.body import JsonObject, Schema, validated
from serve_app.settings.validation import Lenient, field_path
from serve_app.store.records import Item

Kind = Literal["apply_patch", "shell", "local_shell", "tool_search"]

_STRINGS = {"type": "array", "items": {"type": "string"}}
_TIMEOUT = {"type": "integer", "description": "The longest time to run, in milliseconds."}


class _Operation(Lenient):
    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str = ""


class _Commands(Lenient):
    commands: list[str]
    timeout_ms: int | None = None
    max_output_length: int | None = None


class _Command(Lenient):
    command: list[str]
    working_directory: str | None = None
    timeout_ms: int | None = None
    env: dict[str, str] = Field(default_factory=dict)


def _operation(arguments: Item) -> Item:
    operation = _Operation.model_validate(arguments)
    return {"operation": operation.model_dump(exclude={"diff"} if operation.type == "delete_file" else None)}


def _dumped(schema: type[BaseModel], arguments: Item) -> Item:
    return schema.model_validate(arguments).model_dump(exclude_none=True)


class _Type(NamedTuple):
    description: str
    parameters: dict[str, Any]
    field: str
    """The field of a call's item that holds its arguments."""
    fields: Callable[[Item], Item]
    """From the model's arguments to the fields of the item. It raises `ValueError` if they do not fit."""


TYPES: dict[Kind, _Type] = {
    "apply_patch": _Type(
        "Creates, updates or deletes one file. To create one, give every line with a leading `+`. To update one, give "
        "hunks: a line `@@`, and then lines that begin with a space (context), `-` (removed) or `+` (added).",
        object_schema(
            ["type", "path"],
            type={"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            path=text_schema("The file."),
            diff=text_schema("The lines or hunks. Leave it out to delete a file."),
        ),
        "operation",
        _operation,
    ),
    "shell": _Type(
        "Runs shell commands, and returns the output and the exit code of each.",
        object_schema(["commands"], commands=_STRINGS, timeout_ms=_TIMEOUT, max_output_length={"type": "integer"}),
        "action",
        lambda arguments: {"action": _dumped(_Commands, arguments)},
    ),
    "local_shell": _Type(
        'Runs a program. `command` is its name and its arguments, such as ["bash", "-lc", "ls"].',
        object_schema(["command"], command=_STRINGS, working_directory={"type": "string"}, timeout_ms=_TIMEOUT),
        "action",
        lambda arguments: {"action": _dumped(_Command, arguments) | {"type": "exec"}},
    ),
    "tool_search": _Type(
        "Finds more tools, which can be called afterwards.",
        object_schema(["query"], query=text_schema("What the tool should do.")),
        "arguments",
        lambda arguments: {"execution": "client", "arguments": arguments},
    ),
}
CALLS = {f"{kind}_call": kind for kind in TYPES}
OUTPUTS = ("apply_patch_call_output", "shell_call_output", "local_shell_call_output", "tool_search_output")


class _Skill(Lenient):
    name: str = ""
    description: str = ""
    path: str = ""


class _Environment(Lenient):
    type: str = "local"
    skills: list[_Skill] = Field(default_factory=list)


class _Declaration(Lenient):
    type: Kind
    description: str | None = None
    parameters: Schema | None = None
    execution: str = "server"
    environment: _Environment = _Environment()


def offered(entry: JsonObject, location: tuple[str | int, ...]) -> tuple[Tool, Item] | None:
    """The tool for the model and its form for the response object. None if the entry wants OpenAI to run it."""
    given = validated(_Declaration, entry, under=location)
    if given.environment.type != "local" or (given.type == "tool_search" and given.execution != "client"):
        return None
    own = TYPES[given.type]
    skills = [f"\nThe skill {each.name} is in {each.path}: {each.description}" for each in given.environment.skills]
    about = (given.description or own.description) + "".join(skills)
    tool = Tool(given.type, about, given.parameters or own.parameters, param=field_path(location))
    echo = given.model_dump(exclude_unset=True)
    return tool, echo


def call_fields(kind: Kind, arguments: str) -> Item | None:
    """The fields of a call's item, or None if the model's arguments do not make one."""
    try:
        return TYPES[kind].fields(value) if isinstance(value := read_json(arguments), dict) else None
    except ValueError:
        return None


def arguments_of(call: Item) -> str:
    """A past call's arguments, as the model wrote them."""
    given = call.get(TYPES[CALLS[call["type"]]].field)
    arguments = given if isinstance(given, dict) else {}
    if call["type"] == "local_shell_call":
        arguments = {key: value for key, value in arguments.items() if key != "type" and value != {}}
    return json.dumps({key: value for key, value in arguments.items() if value is not None}, ensure_ascii=False)


def _outcome(result: Any) -> str:
    if not isinstance(result, dict):
        return str(result)
    outcome = found if isinstance(found := result.get("outcome"), dict) else {}
    ending = "It timed out." if outcome.get("type") == "timeout" else f"Exit code: {outcome.get('exit_code')}"
    return "\n".join(str(text) for text in (result.get("stdout"), result.get("stderr"), ending) if text)


def result_of(item: Item) -> str:
    output = item.get("output") or ""
    if item["type"] == "tool_search_output":
        names = ", ".join(str(tool.get("name") or tool.get("type")) for tool in item["tools"])
        return f"These tools can now be called: {names}." if names else "No tool was found."
    if item["type"] == "apply_patch_call_output":
        return f"Error: {output or 'The patch failed.'}" if item.get("status") == "failed" else str(output or "Done.")
    return "\n\n".join(map(_outcome, output)) if isinstance(output, list) else str(output)
