"""Adapts a JSON schema to xgrammar, which reads several keywords more narrowly than JSON Schema does.

A grammar that forbids a valid value is worse than none: the model is pushed into a wrong value, and nobody is told. So
a keyword that xgrammar enforces too narrowly is kept only where the client asked for a guarantee.
"""

from dataclasses import dataclass
from typing import Any, Literal

from deployments.families.base import PropertyOrder

Schema = dict[str, Any]

_SHORT = 256
"""The largest `maxLength` that counts as short.

xgrammar allows no escapes in a string of bounded length, and longer strings hold prose or code, which needs them.
"""
_COMBINATORS = ("anyOf", "oneOf", "allOf")
_MAPS = ("properties", "$defs", "definitions", "patternProperties")
_CHILDREN = ("items", "prefixItems", "additionalProperties", *_COMBINATORS)
_DEFINING = {"type", "properties", "items", "$ref", "enum", "const", *_COMBINATORS}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


@dataclass
class SchemaAdapter:
    strictness: Literal["strict", "forced", "loose"]
    """With "strict" the schema must hold. With "forced" a call must be made and finished. "loose" promises neither."""
    is_json: bool = True
    """Whether the model writes JSON. In other forms, a long bounded string costs 0.2 s for each token."""
    order: PropertyOrder = "declared"
    saw_optional: bool = False

    def arguments(self, parameters: Schema) -> Schema:
        root = {"type": "object", **parameters}
        # xgrammar lets a combinator replace its siblings, and does not merge the members of `allOf`.
        if "properties" in root or (isinstance(members := root.get("allOf"), list) and len(members) > 1):
            root = {key: value for key, value in root.items() if key not in _COMBINATORS}
        adapted: Schema = self.adapt(root)
        if adapted.get("properties") == {} and "additionalProperties" not in root:
            del adapted["additionalProperties"]  # A tool without parameters takes none.
        return adapted

    def adapt(self, schema: Any) -> Any:
        if isinstance(schema, list):
            return [self.adapt(member) for member in schema]
        if not isinstance(schema, dict):
            return schema
        result = {key: value for key, value in schema.items() if key not in _COMBINATORS or _defines(value)}
        for key, value in result.items():
            if key in _CHILDREN:
                result[key] = self.adapt(value)
            elif key in _MAPS and isinstance(value, dict):
                result[key] = {name: self.adapt(member) for name, member in value.items()}
        self._object(result)
        self._string(result)
        kinds = kind if isinstance(kind := result.get("type"), list) else [kind]
        if "array" in kinds and "prefixItems" not in result:
            result.setdefault("items", {})
        if "number" in kinds and self.strictness == "loose":  # A bounded number gets six decimals and no exponent.
            result = {key: value for key, value in result.items() if key not in _BOUNDS}
        is_nullable = result.get("nullable") is True and not result.keys() & {"$defs", "definitions"}
        return {"anyOf": [result, {"type": "null"}]} if is_nullable else result

    def _object(self, schema: Schema) -> None:
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if (
            not isinstance(properties, dict)
            or not isinstance(required, list)
            or not schema.keys() & {"properties", "required"}
        ):
            return
        if not properties:
            schema.setdefault("additionalProperties", True)
        properties = properties | {name: {} for name in required if isinstance(name, str) and name not in properties}
        self.saw_optional |= len(properties) > 1 and any(name not in required for name in properties)
        # A grammar takes properties in its schema's order, which must be the one that the model was shown.
        names = list(properties)
        if self.order == "alphabetical":
            names.sort(key=str.lower)
        elif self.order == "required_first":
            names.sort(key=lambda name: (name not in required, name))
        schema["properties"] = {name: properties[name] for name in names}

    def _string(self, schema: Schema) -> None:
        is_strict = self.strictness == "strict"
        is_short = isinstance(limit := schema.get("maxLength"), int) and limit <= _SHORT
        if not ((is_strict or is_short) if self.is_json else (is_strict and is_short)):
            schema.pop("minLength", None)
            schema.pop("maxLength", None)
        # xgrammar matches a pattern against the whole string, and JSON Schema against any part.
        if isinstance(pattern := schema.get("pattern"), str) and not (pattern[:1] == "^" and pattern[-1:] == "$"):
            del schema["pattern"]
            if is_strict and self.is_json:
                before, after = (r"[\s\S]*" * (not anchored) for anchored in (pattern[:1] == "^", pattern[-1:] == "$"))
                schema["pattern"] = f"{before}(?:{pattern.removeprefix('^').removesuffix('$')}){after}"


def _defines(members: Any) -> bool:
    """Whether a combinator's members describe values, and do not merely add conditions such as `required`."""
    return not isinstance(members, list) or any(not isinstance(m, dict) or m.keys() & _DEFINING for m in members)
