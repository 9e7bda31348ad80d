"""A Messages request's tools. Anthropic's own types come without a schema, so those that a client runs get one here."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from pydantic import Field

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Tool
from serve_app.api.common.calls import object_schema, schema_or_empty, text_schema
from serve_app.http.body import MAX_TOOLS, JsonObject, Schema, validated
from serve_app.settings.validation import Lenient, field_path

_FILE_COMMANDS = {
    "path": text_schema("The file or folder."),
    "view_range": {"type": "array", "items": {"type": "integer"}, "description": "view: the first and the last line."},
    "file_text": text_schema("create: the whole content."),
    "old_str": text_schema("str_replace: the exact text to replace, which must occur once."),
    "new_str": text_schema("str_replace: what replaces it."),
    "insert_line": {"type": "integer", "description": "insert: the line after which to insert. 0 is the start."},
}
_INSERT_TEXT = {"insert_text": text_schema("insert: the text.")}
_EDITS = ["view", "create", "str_replace", "insert"]


def _editor(*more_commands: str, **more: Any) -> tuple[str, dict[str, Any]]:
    command = {"type": "string", "enum": [*_EDITS, *more_commands]}
    return "Views, creates and edits text files.", object_schema(
        ["command", "path"], command=command, **_FILE_COMMANDS | more
    )


_OLDER_INSERT = {"new_str": text_schema("str_replace: what replaces it. insert: the text.")}
_CLIENT_TYPES: dict[str, tuple[str, dict[str, Any]]] = {
    "bash_": (
        "Runs a command in a bash session that keeps its state between calls.",
        object_schema(
            [],
            command=text_schema("The command. It is required, unless `restart` is true."),
            restart={"type": "boolean", "description": "Start the session anew."},
        ),
    ),
    "text_editor_20241022": _editor("undo_edit", **_OLDER_INSERT),
    "text_editor_20250124": _editor("undo_edit", **_OLDER_INSERT),
    "text_editor_20250429": _editor(**_OLDER_INSERT),
    "text_editor_": _editor(**_INSERT_TEXT),
    "memory_": (
        "Keeps notes as files under /memories, which outlast this conversation. View that folder before you begin a "
        "task, and record your progress there as you go.",
        object_schema(
            ["command"],
            command={"type": "string", "enum": [*_EDITS, "delete", "rename"]},
            **_FILE_COMMANDS | _INSERT_TEXT,
            old_path=text_schema("rename: the present path."),
            new_path=text_schema("rename: the new path."),
        ),
    ),
    "wait_": (
        "Waits until a tool call that is still running has a result.",
        object_schema([], timeout_seconds={"type": "integer", "description": "The longest time to wait."}),
    ),
}
"""By the start of the type. The first that fits counts."""


class _Tool(Lenient):
    name: str = Field(min_length=1)
    description: str = ""
    input_schema: Schema | None = None
    input_examples: list[JsonObject] = Field(default_factory=list)
    strict: bool = False
    defer_loading: bool = False
    max_wait_seconds: int | None = None

    def neutral(self, path: str) -> Tool:
        about = "".join(f"\nExample input: {json.dumps(e, ensure_ascii=False)}" for e in self.input_examples)
        about += f" One wait lasts at most {self.max_wait_seconds} s." if self.max_wait_seconds else ""
        return Tool(self.name, self.description + about, schema_or_empty(self.input_schema), self.strict, path)


class Declared(NamedTuple):
    kind: str
    name: str
    tool: Tool | None
    """None for a type that only Anthropic can run, or that needs a model which sees images."""
    is_deferred: bool = False


class ToolChange(NamedTuple):
    """A `tool_addition` or a `tool_removal`."""

    name: str
    is_added: bool
    declared: Declared | None = None
    """The definition, if the block has one."""


def declared_tool(entry: Any, location: tuple[str | int, ...]) -> Declared:
    path = field_path(location)
    if not isinstance(entry, dict):
        raise InvalidRequest(f"`{path}` should be an object.", path)
    if (kind := str(entry.get("type") or "custom")) != "custom" and not entry.get("input_schema"):
        if (known := next((known for start, known in _CLIENT_TYPES.items() if kind.startswith(start)), None)) is None:
            return Declared(kind, str(entry.get("name") or kind)[:100], None)
        entry = entry | {"description": known[0], "input_schema": known[1]}
    tool = validated(_Tool, entry, under=location)
    return Declared(kind, tool.name, tool.neutral(path), tool.defer_loading)


def shown_tools(declared: list[Declared], referenced: Iterable[str], changes: list[ToolChange]) -> list[Tool]:
    # Baton does not run Anthropic's hosted tool search. If a request relies on it, nothing would ever load a deferred
    # tool, so all tools are declared at once.
    defers = not any(entry.kind.startswith("tool_search") for entry in declared)
    shown = [each.tool for each in declared if each.tool and not (each.is_deferred and defers)]
    hidden = {each.name: each.tool for each in declared if each.tool and each.is_deferred and defers}
    shown += [hidden.pop(name) for name in referenced if name in hidden]
    if not changes:
        return shown
    offered = {tool.name: tool for tool in shown}
    known = hidden | offered
    for change in changes:
        if change.declared and change.declared.tool:
            known[change.name] = change.declared.tool
        if not change.is_added:
            offered.pop(change.name, None)
        elif change.name in known:
            offered[change.name] = known[change.name]
    if len(offered) > MAX_TOOLS:
        raise InvalidRequest(f"`messages` add tools beyond the limit of {MAX_TOOLS}.", "messages")
    return list(offered.values())
