"""Adapts a JSON schema to xgrammar, which reads several keywords more narrowly than JSON Schema does.

A grammar that forbids a valid value is worse than none: the model is pushed into a wrong value, and nobody is told. So
a keyword that xgrammar enforces too narrowly is kept only where the client asked for a guarantee.
"""

import json
import re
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
_DEFINITIONS = ("$defs", "definitions")
_UNICODE_CLASS = re.compile(r"\\[pP]\{")
_MAX_COPIES = 200_000
"""How many characters of a schema may be repeated in its unions' branches."""
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


@dataclass
class SchemaAdapter:
    strictness: Literal["strict", "forced", "loose"]
    """With "strict" the schema must hold. With "forced" a call must be made and finished. "loose" promises neither."""
    is_json: bool = True
    """Whether the model writes JSON. In other forms, a long bounded string costs 0.2 s for each token."""
    order: PropertyOrder = "declared"
    saw_optional: bool = False
    _copies: int = 0

    def arguments(self, parameters: Schema) -> Schema:
        root = {"type": "object", **parameters}
        # xgrammar lets a combinator replace its siblings, and does not merge the members of `allOf`.
        if "properties" in root or (isinstance(members := root.get("allOf"), list) and len(members) > 1):
            has_more = any(root.get(key) and _defines(root[key]) for key in _COMBINATORS)
            root = {key: value for key, value in root.items() if key not in _COMBINATORS}
            root |= {"additionalProperties": True} if has_more else {}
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
        result = self._with_properties_in_branches(result)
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

    def _with_properties_in_branches(self, schema: Schema) -> Schema:
        """xgrammar lets a union replace the properties beside it, so each branch gets them too."""
        union = next((key for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list)), None)
        if union is None or not isinstance(schema.get("properties"), dict):
            return schema
        self._copies += len(schema[union]) * len(json.dumps(schema["properties"]))
        if self._copies > _MAX_COPIES or not all(map(_is_plain_object, [schema | {union: None}, *schema[union]])):
            return {key: value for key, value in schema.items() if key != union} | {"additionalProperties": True}
        common = {key: value for key, value in schema.items() if key not in (union, *_DEFINITIONS)}
        branches = [
            common
            | branch
            | {"properties": common["properties"] | branch.get("properties", {})}
            | {"required": list(dict.fromkeys(common.get("required", []) + branch.get("required", [])))}
            for branch in schema[union]
        ]
        return {"anyOf": branches} | {key: schema[key] for key in _DEFINITIONS if key in schema}

    def _object(self, schema: Schema) -> None:
        patterns = schema.get("patternProperties")
        if isinstance(patterns, dict) and not all(map(_is_read_rightly, patterns)):
            del schema["patternProperties"]
            schema["additionalProperties"] = True
        if schema.keys() & {"minProperties", "maxProperties"} and not schema.keys() & {
            "properties",
            "patternProperties",
        }:
            schema.setdefault("additionalProperties", True)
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
        is_strict, is_loose = self.strictness == "strict", self.strictness == "loose"
        is_short = isinstance(limit := schema.get("maxLength"), int) and limit <= _SHORT
        if is_loose or not ((is_strict or is_short) if self.is_json else (is_strict and is_short)):
            schema.pop("minLength", None)
            schema.pop("maxLength", None)
        if not is_strict:
            schema.pop("format", None)
        if isinstance(pattern := schema.get("pattern"), str) and (is_loose or not _is_read_rightly(pattern)):
            del schema["pattern"]
            if is_strict and self.is_json and not _UNICODE_CLASS.search(pattern):
                before, after = (r"[\s\S]*" * (not anchored) for anchored in (pattern[:1] == "^", pattern[-1:] == "$"))
                schema["pattern"] = f"{before}(?:{pattern.removeprefix('^').removesuffix('$')}){after}"


def _is_read_rightly(pattern: str) -> bool:
    """xgrammar matches a pattern against the whole string, and takes `\\p{L}` for four letters."""
    return pattern[:1] == "^" and pattern[-1:] == "$" and not _UNICODE_CLASS.search(pattern)


def _is_plain_object(schema: Any) -> bool:
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        return False
    required = schema.get("required", [])
    has_names = isinstance(required, list) and all(isinstance(name, str) for name in required)
    is_combined = any(schema.get(key) for key in ("$ref", *_COMBINATORS))
    return has_names and isinstance(schema.get("properties", {}), dict) and not is_combined


def _defines(members: Any) -> bool:
    """Whether a combinator's members describe values, and do not merely add conditions such as `required`."""
    return not isinstance(members, list) or any(not isinstance(m, dict) or m.keys() & _DEFINING for m in members)
