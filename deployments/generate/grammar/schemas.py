"""Writes a JSON schema anew for xgrammar, with only the keywords that it reads as JSON Schema does.

A grammar that forbids a valid value is worse than none: the model is pushed into a wrong value, and nobody is told. So
whatever xgrammar cannot express is loosened, and Postprocess counts the calls that miss their schema.
"""

import json
import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from deployments.families.base import PropertyOrder
from deployments.families.value_types import kind_of, referred
from deployments.generate.grammar.merging import MAY_HAVE_OTHERS, UNIONS, Schema, listed, members_of, merged, types_of
from deployments.generate.grammar.patterns import ANY_CHARACTER, WITH_ESCAPES, Unreadable, whole_in_json, with_an_escape

_SHORT = 256
"""The longest bound on a string that is worth its cost in a call for which no guarantee was asked."""
_MAX_COPIES = 200_000
"""How many characters of a schema may be repeated in order to merge them into others."""
_MAX_DEPTH = 40
"""Below this level nothing is repeated any more, because a schema may refer to itself."""
_MAX_INTEGER = 2**62
_FORMATS = {"date", "time", "date-time", "duration", "uuid", "ipv4", "ipv6", "email", "hostname", "uri"}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties", "patternProperties", "propertyNames"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"pattern", "minLength", "maxLength", "format"},
    "number": set(_BOUNDS),
    "integer": set(),
    "boolean": set(),
    "null": set(),
}
_SHAPING = {"enum", "const", "$ref", "allOf", "nullable", *UNIONS}.union(*_KEYWORDS.values())
_MAY_LIST_MORE = {MAY_HAVE_OTHERS, "then", "else", "dependentSchemas", "dependencies", "$dynamicRef", "$recursiveRef"}


@dataclass
class SchemaAdapter:
    """Adapts one schema. In the result, a schema is empty, or a `$ref`, an `anyOf`, an `enum` or of one `type`."""

    strictness: Literal["strict", "forced", "loose"]
    """With "strict" the schema must hold. With "forced" a call must be made and finished. "loose" promises neither."""
    is_json: bool = True
    """Whether the model writes JSON. In other forms, a long bounded string costs 0.2 s for each token."""
    order: PropertyOrder = "declared"
    has_free_keys: bool = False
    """Whether some object may have a key that the schema does not list."""
    _root: Schema = field(default_factory=dict)
    _names: dict[str, str] = field(default_factory=dict)
    _waiting: list[str] = field(default_factory=list)
    _copies: int = 0

    def arguments(self, parameters: Schema) -> Schema:
        """A tool's parameters, as one object or an `anyOf` of objects."""
        self._root = parameters
        adapted = self._value(self._flat({"allOf": [parameters], "type": "object"}, 0) | {"type": "object"}, 0)
        objects = [each for each in adapted.get("anyOf", [adapted]) if each.get("type") == "object"]
        if len(objects) < len(adapted.get("anyOf", [adapted])):
            objects = [self._object({}, 0)]
        if parameters.get("properties") == {} and not parameters.keys() - {"type", "properties", "required", "title"}:
            objects = [objects[0] | {"additionalProperties": bool(parameters.get("required"))}]  # It takes nothing.
        return self._with_definitions(objects[0] if len(objects) == 1 else {"anyOf": objects})

    def adapt(self, schema: Any) -> Schema:
        self._root = schema if isinstance(schema, dict) else {}
        return self._with_definitions(self._value(schema, 0))

    def _with_definitions(self, adapted: Schema) -> Schema:
        definitions = {}
        while self._waiting:
            pointer = self._waiting.pop()
            definitions[self._names[pointer]] = self._value(referred(pointer, self._root), 2)
        return adapted | {"$defs": definitions} if definitions else adapted

    def _reference(self, pointer: Any) -> Schema:
        if not _is_local(pointer):
            return self._anything()
        if referred(pointer, self._root) is None:
            return {"$ref": pointer}  # xgrammar names the fault.
        if pointer not in self._names:
            self._names[pointer] = f"d{len(self._names)}"
            self._waiting.append(pointer)
        return {"$ref": f"#/$defs/{self._names[pointer]}"}

    def _anything(self) -> Schema:
        self.has_free_keys = True
        return {}

    def _may_copy(self, schema: Any, depth: int, times: int = 1) -> bool:
        if self._copies <= _MAX_COPIES:
            self._copies += times * len(json.dumps(schema))
        return self._copies <= _MAX_COPIES and depth < _MAX_DEPTH

    def _flat(self, schema: Any, depth: int) -> Schema:
        """The schema without `allOf` and `$ref`, merged with what those name."""
        if not isinstance(schema, dict):
            return {}
        parts, flat = listed(schema, "allOf"), Schema()
        if "$ref" in schema:
            target = referred(schema["$ref"], self._root) if _is_local(schema["$ref"]) else None
            is_known = target is not None and self._may_copy(target, depth)
            parts = [*parts, target if is_known else {MAY_HAVE_OTHERS: True}]
        for part in parts:
            flat = merged(flat, self._flat(part, depth + 1))
        return merged(flat, {key: value for key, value in schema.items() if key not in ("allOf", "$ref")})

    def _value(self, schema: Any, depth: int) -> Schema:
        if not isinstance(schema, dict):
            return self._anything()
        if depth and "$id" in schema and schema is not self._root and '"$ref"' in json.dumps(schema):
            return self._anything()  # An `$id` changes what the references below it mean.
        shaping = schema.keys() & (_SHAPING | _MAY_LIST_MORE)
        if shaping == {"$ref"}:
            return self._reference(schema["$ref"])
        if shaping == {"allOf"} and len(parts := listed(schema, "allOf")) == 1 and "type" not in schema:
            return self._value(parts[0], depth + 1)
        flat = self._flat(schema, depth)
        branches = self._branches(flat, depth) + [{"type": "null"}] * (flat.get("nullable") is True)
        branches = [inner for each in branches for inner in each.get("anyOf", [each])]
        if not branches or {} in branches:
            return self._anything()
        return branches[0] if len(branches) == 1 else {"anyOf": branches}

    def _branches(self, schema: Schema, depth: int) -> list[Schema]:
        if values := [schema["const"]] if "const" in schema else listed(schema, "enum"):
            return _constants(values)
        if union := next((keyword for keyword in UNIONS if listed(schema, keyword)), None):
            members = [member for member in schema[union] if member is not False]
            common = {key: value for key, value in schema.items() if key not in (union, "$defs", "definitions", "$id")}
            if not common.keys() & (_SHAPING | _MAY_LIST_MORE | {"type"}):
                return [self._value(member, depth + 1) for member in members]
            if self._may_copy(common, depth, len(members)):
                return [self._value(merged(common, self._flat(each, depth + 1)), depth + 1) for each in members]
            schema = schema | {MAY_HAVE_OTHERS: True}
        kinds = [kind for kind in _KEYWORDS if kind in types_of(schema)]
        if not kinds and (implied := [kind for kind, keywords in _KEYWORDS.items() if keywords & schema.keys()]):
            # Whoever wants a guarantee and lists properties without a `type` means an object.
            kinds = ["object"] if self.strictness != "loose" and "object" in implied else list(_KEYWORDS)
        return [{"type": kind} | self._of_type(kind, schema, depth) for kind in kinds] or [{}]

    def _of_type(self, kind: str, schema: Schema, depth: int) -> Schema:
        match kind:
            case "object":
                return self._object(schema, depth)
            case "array":
                return self._array(schema, depth)
            case "string":
                return self._string(schema, depth)
            case "integer":
                return _integer_bounds(schema)
            case "number" if self.strictness != "loose":  # A bounded number gets six decimals and no exponent.
                return {key: schema[key] for key in _BOUNDS if _is_number(schema.get(key))}
        return {}

    def _object(self, schema: Schema, depth: int) -> Schema:
        required = list(dict.fromkeys(name for name in listed(schema, "required") if isinstance(name, str)))
        given = {name: value for name, value in members_of(schema, "properties").items() if value is not False}
        # A grammar takes properties in its schema's order, which must be the one that the model was shown.
        names = list(given | dict.fromkeys(required))
        if self.order == "alphabetical":
            names.sort(key=str.lower)
        elif self.order == "required_first":
            needed = set(required)
            names.sort(key=lambda name: (name not in needed, name))
        result: Schema = {"type": "object", "required": required}
        result["properties"] = {name: self._value(given.get(name), depth + 1) for name in names}
        counts = _counts(schema, "minProperties", "maxProperties")
        is_open = not given or schema.keys() & _MAY_LIST_MORE or counts.get("minProperties", 0) > len(names)
        others = schema.get("additionalProperties", schema.get("unevaluatedProperties", bool(is_open)))
        if others is False and "additionalProperties" not in schema and schema.keys() & _MAY_LIST_MORE:
            others = True
        patterns = members_of(schema, "patternProperties")
        if others is False and not patterns:
            return result | {"additionalProperties": False}
        self.has_free_keys = True
        if patterns and "additionalProperties" not in schema:
            others = True
        result["additionalProperties"] = self._value({"anyOf": [*patterns.values(), others]}, depth + 1) or True
        return result if names else result | counts | self._key_names(schema, others)

    def _key_names(self, schema: Schema, others: Any) -> Schema:
        rule = members_of(schema, "propertyNames")
        if others is False:
            rule = {"pattern": "|".join(schema["patternProperties"])}
        if (values := listed(rule, "enum")) and all(isinstance(value, str) for value in values):
            return {"propertyNames": {"enum": values}}
        names = self._string(rule, _MAX_DEPTH) if self.strictness == "strict" and self.is_json else {}
        return {"propertyNames": {"type": "string"} | names} if names and "anyOf" not in names else {}

    def _array(self, schema: Schema, depth: int) -> Schema:
        first, rest = listed(schema, "prefixItems"), schema.get("items")
        if isinstance(rest, list):  # Tuples before the draft of 2020.
            first, rest = rest, schema.get("additionalItems")
        result: Schema = _counts(schema, "minItems", "maxItems") | {"items": self._value(rest, depth + 1)}
        if rest is False and result.get("minItems", 0) <= len(first):
            result["maxItems"] = min(len(first), result.get("maxItems", len(first)))
        first = first[: result.get("maxItems")]
        return result | {"prefixItems": [self._value(item, depth + 1) for item in first]} if first else result

    def _string(self, schema: Schema, depth: int) -> Schema:
        is_strict = self.strictness == "strict"
        if is_strict and isinstance(form := schema.get("format"), str) and form in _FORMATS:
            return {"format": form}
        if isinstance(pattern := schema.get("pattern"), str):
            with suppress(Unreadable):
                whole = whole_in_json(pattern, is_in_schema=True)
                if "\\\\" not in whole:  # Without escapes, it reads the same in every form of arguments.
                    return {"pattern": f"^{whole}$"}
                if self.is_json and (is_strict or ANY_CHARACTER not in whole):
                    return {"pattern": f"^{WITH_ESCAPES}{whole}$"}
        lengths = _counts(schema, "minLength", "maxLength")
        least, most = lengths.get("minLength", 0), lengths.get("maxLength")
        is_short = most is not None and most <= _SHORT
        if self.is_json and (least or most is not None) and (is_strict or is_short):
            escaped = [] if most == 0 else [{"type": "string", "pattern": with_an_escape(most)}]
            return {"anyOf": [{"type": "string"} | lengths, *escaped]}
        # Only an argument itself is written without escapes. A string inside one is JSON again.
        return lengths if is_strict and is_short and depth == 1 and not self.is_json else {}


def _is_local(pointer: Any) -> bool:
    return isinstance(pointer, str) and (pointer == "#" or pointer.startswith("#/"))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _MAX_INTEGER


def _counts(schema: Schema, least: str, most: str) -> Schema:
    counts = {
        key: int(schema[key]) for key in (least, most) if _is_number(schema.get(key)) and 0 <= schema[key] < 2**30
    }
    return counts if counts.get(least, 0) <= counts.get(most, math.inf) else {}


def _integer_bounds(schema: Schema) -> Schema:
    given = {key: schema[key] for key in _BOUNDS if _is_number(schema.get(key))}
    lows = [math.ceil(given["minimum"])] if "minimum" in given else []
    lows += [math.floor(given["exclusiveMinimum"]) + 1] if "exclusiveMinimum" in given else []
    highs = [math.floor(given["maximum"])] if "maximum" in given else []
    highs += [math.ceil(given["exclusiveMaximum"]) - 1] if "exclusiveMaximum" in given else []
    bounds = ({"minimum": max(lows)} if lows else {}) | ({"maximum": min(highs)} if highs else {})
    return bounds if bounds.get("minimum", -math.inf) <= bounds.get("maximum", math.inf) else {}


def _constants(values: list[Any]) -> list[Schema]:
    """xgrammar allows a listed object or array only without spaces, so each is described by its members."""
    scalars = [value for value in values if kind_of(value) not in ("object", "array")]
    scalars = [int(value) if isinstance(value, float) and value.is_integer() else value for value in scalars]
    schemas: list[Schema] = [{"enum": scalars}] if scalars else []
    for value in values:
        if isinstance(value, dict):
            members = {name: _constants([member])[0] for name, member in value.items()}
            schemas.append(
                {"type": "object", "properties": members, "required": list(value), "additionalProperties": False}
            )
        elif isinstance(value, list):
            items = {"prefixItems": [_constants([item])[0] for item in value]} if value else {}
            schemas.append({"type": "array", "items": {}, "minItems": len(value), "maxItems": len(value)} | items)
    return schemas
