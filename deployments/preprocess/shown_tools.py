"""Makes sure that a prompt shows all that the grammar holds a tool's calls to.

A template that prints tools in a notation of its own leaves out what that lacks, such as references, unions and bounds.
So each tool is rendered once with a mark in place of every name and constraint. The parameters whose marks do not all
come out are added to the tool's description, as JSON Schema.
"""

import json
import re
from collections.abc import Callable
from itertools import count
from typing import Any

from msgspec.structs import replace

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import RAW_GRAMMAR, Tool
from deployments.runtime.deadline import check_deadline

Declare = Callable[[Tool], str]
"""Renders a prompt that declares one tool."""

_FIRST_MARK = 7_391_000_000
_MARK = re.compile(r"7391\d{6}")
_DEFINITIONS = ("$defs", "definitions")
_UNIONS = ("anyOf", "oneOf", "allOf")
_CHILDREN = ("items", "prefixItems", "additionalProperties", *_UNIONS)
_TEXTS = ("pattern", "const")
_BOUNDS = re.compile("(exclusiveM|m)(in|ax)imum|(min|max)(Length|Items)")
_NO_BOUND = 2**31 - 1
"""Generators of schemas give every integer the bounds of its machine type, which tell a model nothing."""
_KEYWORDS = {"description", "type", "properties", "required", "nullable", "items", "enum", "default", "title"}
"""A template may take a property with such a name for the keyword."""
_PLAIN_TYPES = ("string", "number", "integer", "boolean", "array", "object")


class _Marker:
    """Copies a schema, with marks in it."""

    def __init__(self) -> None:
        self.owners: dict[str, str] = {}
        """For each mark, the parameter or the keyword at the top that it lies in."""
        self._numbers = count(_FIRST_MARK)
        self._owner: str | None = None

    def parameters(self, schema: dict[str, Any]) -> dict[str, Any]:
        marked = {key: value for key, value in schema.items() if key not in ("properties", "required")}
        for key in marked.keys() & {*_DEFINITIONS, *_CHILDREN}:
            self._owner = key
            marked |= self._schema({key: schema[key]})
        self._owner = None
        return marked | self._properties(schema)

    def _mark(self) -> str:
        check_deadline()
        self.owners[mark := str(next(self._numbers))] = self._owner or ""
        return mark

    def _properties(self, schema: dict[str, Any]) -> dict[str, Any]:
        given, is_top = schema.get("properties"), self._owner is None
        if not isinstance(given, dict):
            return {}
        names, marked = {}, {}
        for name, value in given.items():
            self._owner = f".{name}" if is_top else self._owner
            names[name] = name if name in _KEYWORDS else f"p{self._mark()}"
            marked[names[name]] = copy = self._schema(value)
            if name in _KEYWORDS and isinstance(copy, dict):
                copy["description"] = self._mark()
        required = listed if isinstance(listed := schema.get("required"), list) else []
        # A name that is printed only among the required ones has not been declared.
        return {"properties": marked, "required": [name for name in required if isinstance(name, str)]}

    def _schema(self, schema: Any, is_branch: bool = False) -> Any:
        if isinstance(schema, list):
            return [self._schema(each, is_branch) for each in schema]
        if not isinstance(schema, dict):
            return schema
        marked = dict(schema)
        for key, value in schema.items():
            if key in _CHILDREN:
                marked[key] = self._schema(value, key in _UNIONS)
            elif key in _DEFINITIONS and isinstance(value, dict):
                marked[key] = {name: self._schema(each, True) for name, each in value.items()}
            elif key in _TEXTS:
                marked[key] = self._mark()
            elif key == "enum" and isinstance(value, list) and value:
                marked[key] = [self._mark() if isinstance(value[0], str) else int(self._mark())]
            elif _BOUNDS.fullmatch(key) and isinstance(value, int | float) and abs(value) < _NO_BOUND:
                marked[key] = int(self._mark())
        if is_branch and schema.get("type") in _PLAIN_TYPES[:4] and not schema.keys() & {"enum", "const"}:
            marked |= {"type": "string", "enum": [self._mark()]}  # A type cannot be marked, but a choice can.
        return marked | self._properties(schema)


def _plainly_typed(parameters: dict[str, Any]) -> dict[str, Any]:
    """Parameters that any template can print."""

    def plain(schema: Any) -> dict[str, Any]:
        own = schema if isinstance(schema, dict) else {}
        kinds = own["type"] if isinstance(own.get("type"), list) else [own.get("type")]
        kind = next((kind for kind in kinds if kind in _PLAIN_TYPES), "string")
        items = {"items": {"type": "string"}} if kind == "array" else {}
        return {"type": kind, "description": str(own.get("description", ""))} | items

    given = properties if isinstance(properties := parameters.get("properties"), dict) else {}
    return {"type": "object", "properties": {name: plain(schema) for name, schema in given.items()}}


def _with_schema(tool: Tool, schema: dict[str, Any]) -> Tool:
    text = json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
    return replace(tool, description=f"{tool.description}\n\nThe arguments follow this JSON Schema: {text}".lstrip())


def shown(tool: Tool, declare: Declare | None) -> Tool:
    """The tool as a template should get it. `declare` is None for one that prints whole schemas."""
    if RAW_GRAMMAR in tool.parameters:  # The description has it.
        tool = replace(tool, parameters={key: each for key, each in tool.parameters.items() if key != RAW_GRAMMAR})
    if declare is None:
        return tool
    marker, parameters = _Marker(), tool.parameters
    try:
        printed = set(_MARK.findall(declare(Tool("probe", "A tool.", marker.parameters(parameters)))))
    except InvalidRequest:
        return replace(_with_schema(tool, parameters), parameters=_plainly_typed(parameters))
    if not (hidden := {owner for mark, owner in marker.owners.items() if mark not in printed}):
        return tool
    given = properties if isinstance(properties := parameters.get("properties"), dict) else {}
    is_wanted = {name: f".{name}" in hidden or '"$ref"' in json.dumps(schema) for name, schema in given.items()}
    missing = {"properties": {name: given[name] for name in given if is_wanted[name]}} if given else {}
    return _with_schema(tool, missing | {k: v for k, v in parameters.items() if k in hidden or k in _DEFINITIONS})
