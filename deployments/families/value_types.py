"""Infers the JSON type of an unquoted argument. The text cannot tell `1` from `"1"`, but the tool's schema can."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from deployments.contracts.json_text import read_json

_ALL = frozenset({"null", "integer", "number", "boolean", "object", "array", "string"})
_KINDS = {type(None): "null", bool: "boolean", int: "integer", float: "number", dict: "object", list: "array"}
_PYTHON = {"None": "null", "True": "true", "False": "false"}  # Qwen's templates replay values this way.
_LONGEST_SCALAR = 64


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
            value = read_json(_PYTHON.get(bare, bare))
            kind = _KINDS.get(type(value))
            if kind in self.types or (kind == "integer" and "number" in self.types):
                return json.dumps(value, ensure_ascii=False, allow_nan=False)
            if kind == "number" and "integer" in self.types and value.is_integer():
                return str(int(value))
        except (ValueError, RecursionError):
            pass
        return json.dumps(text, ensure_ascii=False)


def _alternatives(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """The schema and all that it refers to or combines."""
    found: dict[int, dict[str, Any]] = {}
    waiting = [schema]
    while waiting:
        if isinstance(schema := waiting.pop(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            for key in ("anyOf", "oneOf", "allOf"):
                waiting += _listed(schema.get(key))
            if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
                referred: Any = root
                for step in target.split("/")[1:]:
                    referred = (
                        referred.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(referred, dict) else None
                    )
                waiting.append(referred)
    return list(found.values())


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def allowed_types(parameters: dict[str, Any], key: str) -> AllowedTypes:
    allowed = AllowedTypes(set())
    for holder in _alternatives(parameters, parameters):
        properties = holder.get("properties")
        own = properties.get(key) if isinstance(properties, dict) else None
        for schema in _alternatives(own or holder.get("additionalProperties"), parameters):
            allowed.types.update(kind for kind in _listed(schema.get("type")) if isinstance(kind, str) and kind in _ALL)
            for value in [*_listed(schema.get("enum")), *([schema["const"]] if "const" in schema else [])]:
                allowed.types.add(_KINDS.get(type(value), "string"))
                if isinstance(value, str):
                    allowed.strings.add(value)
    return allowed if allowed.types else AllowedTypes()
