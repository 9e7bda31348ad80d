"""Infers the JSON type of an unquoted argument. The text cannot tell `1` from `"1"`, but the tool's schema can."""

import ast
import json
import math
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from deployments.contracts.json_text import read_json

_ALL = frozenset({"null", "integer", "number", "boolean", "object", "array", "string"})
_KINDS = {type(None): "null", bool: "boolean", int: "integer", float: "number", dict: "object", list: "array"}
_PYTHON = {"None": "null", "True": "true", "False": "false"}  # Qwen's templates replay values this way.
_LONGEST_SCALAR = 64
_LONGEST_PYTHON = 2**20


@dataclass
class AllowedTypes:
    """The JSON types that a property's schema allows."""

    types: set[str] = field(default_factory=lambda: set(_ALL))
    strings: set[str] = field(default_factory=set)
    """The strings that it lists in an `enum` or `const`."""

    @property
    def max_buffered(self) -> float:
        """How many characters to buffer. A longer value can only be a string, and so can be streamed."""
        if "string" not in self.types or self.types & {"object", "array"}:
            return math.inf
        return _LONGEST_SCALAR + max(map(len, self.strings), default=0) if self.strings or len(self.types) > 1 else 0

    def json(self, text: str) -> str:
        bare = text.strip()
        if bare in self.strings and text not in self.strings:
            text = bare
        try:
            value = _literal(bare)
            kind = _KINDS.get(type(value))
            if kind in self.types or (kind == "integer" and "number" in self.types):
                return json.dumps(value, ensure_ascii=False, allow_nan=False)
            if kind == "number" and "integer" in self.types and value.is_integer():
                return str(int(value))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):  # The last is for deep nesting.
            pass
        return json.dumps(text, ensure_ascii=False)


def _literal(text: str) -> Any:
    """Read JSON, or a list or dict as Python prints it, which is how some templates replay them."""
    try:
        return read_json(_PYTHON.get(text, text))
    except ValueError:
        if text[:1] not in ("[", "{") or len(text) > _LONGEST_PYTHON:
            raise
        return read_json(json.dumps(ast.literal_eval(text), allow_nan=False))


def _alternatives(schemas: list[Any], root: dict[str, Any]) -> list[dict[str, Any]]:
    """The schemas and all that they refer to or combine."""
    found: dict[int, dict[str, Any]] = {}
    waiting = list(schemas)
    while waiting:
        if isinstance(schema := waiting.pop(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            for key in ("anyOf", "oneOf", "allOf"):
                waiting += _listed(schema.get(key))
            if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
                waiting.append(referred(target, root))
    return list(found.values())


def referred(pointer: str, root: dict[str, Any]) -> Any:
    """What a local `$ref` names, or None."""
    found: Any = root
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(found, list):
            found = found[int(step)] if step.isdecimal() and int(step[:9]) < len(found) and len(step) < 9 else None
        else:
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


class ValueSchema:
    """What a tool's parameters say about one value, at any depth."""

    def __init__(self, root: dict[str, Any], schemas: list[Any] | None = None) -> None:
        self.root = root
        self.schemas = [root] if schemas is None else schemas
        self.alternatives = _alternatives(self.schemas, root)

    def member(self, key: str) -> "ValueSchema":
        found = []
        for holder in self.alternatives:
            own = properties.get(key) if isinstance(properties := holder.get("properties"), dict) else None
            found.append(own or holder.get("additionalProperties"))
        return ValueSchema(self.root, found)

    def item(self) -> "ValueSchema":
        keys = ("items", "prefixItems")
        return ValueSchema(self.root, [s for holder in self.alternatives for k in keys for s in _listed(holder.get(k))])

    def allowed(self) -> AllowedTypes:
        allowed = AllowedTypes(set())
        for schema in self.alternatives:
            allowed.types.update(kind for kind in _listed(schema.get("type")) if isinstance(kind, str) and kind in _ALL)
            for value in listed_values(schema):
                allowed.types.add(kind_of(value))
                if isinstance(value, str):
                    allowed.strings.add(value)
        return allowed if allowed.types else AllowedTypes()


def listed_values(schema: dict[str, Any]) -> list[Any]:
    return [*_listed(schema.get("enum")), *([schema["const"]] if "const" in schema else [])]


def kind_of(value: Any) -> str:
    """A value's type, as JSON Schema names it."""
    return _KINDS.get(type(value), "string")
