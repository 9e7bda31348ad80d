"""Tools' schemas as pydantic, zod and MCP servers write them, and seeded values that are valid for a schema."""

import datetime
import enum
import random
from typing import Annotated, Any, Literal

from jsonschema import Draft202012Validator, validators
from pydantic import BaseModel, ConfigDict, Field, HttpUrl

from deployments.families.value_types import referred


class Tide(enum.Enum):
    EBB = "ebbing"
    FLOOD = "flooding"


class Berth(BaseModel):
    quay_name: str = Field(min_length=1, max_length=40)
    slot_number: int = Field(ge=1, lt=300)


class Ferry(BaseModel):
    vessel_kind: Literal["ferry"]
    passengers: int | None = None


class Tug(BaseModel):
    model_config = ConfigDict(extra="forbid")
    vessel_kind: Literal["tugboat"]
    towed: list["Tug"] = []


class Booking(BaseModel):
    berth: Berth
    vessel: Annotated[Ferry | Tug, Field(discriminator="vessel_kind")]
    tide: Tide | None = None
    latitude: float = Field(0, ge=-90, le=90)
    day: datetime.date | None = None
    page: HttpUrl | None = None
    crew: dict[str, int] = {}
    position: tuple[int, str] | None = None


class Note(BaseModel):
    description: str = Field(max_length=200)
    type: Literal["remark", "warning", 3] = "remark"
    file_name: str = Field("a.txt", pattern=r"^.+\.txt$")
    town: str = Field("Cork", pattern=r"^[A-Za-zö ]+$")
    extra: Any = None


_TEXT = {"type": "string"}
_ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "origin": {"anyOf": [{"type": "string", "minLength": 1}, {"type": "null"}]},
        "target": {"$ref": "#/properties/origin/anyOf/0"},
        "count": {"type": "integer", "exclusiveMinimum": 0, "maximum": 9007199254740991},
        "limit": {"type": ["integer", "null"]},
        "pair": {"type": "array", "minItems": 2, "maxItems": 2, "items": [_TEXT, {"type": "number"}]},
        "headers": {"type": "object", "propertyNames": _TEXT, "additionalProperties": _TEXT},
        "both": {
            "allOf": [
                {"type": "object", "properties": {"west_side": _TEXT}, "required": ["west_side"]},
                {"type": "object", "properties": {"east_side": {"type": "boolean"}}},
            ]
        },
    },
    "required": ["target", "limit"],
    "additionalProperties": False,
}
_BY_HAND = {
    "type": "object",
    "properties": {
        "-n": {"type": "boolean", "nullable": True},
        "metadata": {"type": "object", "maxProperties": 16},
        "traces": {"type": "object", "patternProperties": {"^x-": _TEXT}},
        "preset": {"enum": [{"depth": 1}, [1, 2], "shallow"]},
        "source": {
            "properties": {"label": _TEXT},
            "required": ["label"],
            "oneOf": [
                {"properties": {"address": _TEXT}, "required": ["address"]},
                {"properties": {"local_file": _TEXT}, "required": ["local_file"]},
            ],
        },
    },
    "additionalProperties": {"type": "integer"},
}
SCHEMAS = {"book": Booking.model_json_schema(), "note": Note.model_json_schema(), "route": _ZOD, "fetch": _BY_HAND}

_TEXTS = [
    'the "moor"',
    "C:\\logs\\may.txt",
    "two\nlines",
    "Köln",
    "a<b",
    "204",
    "https://example.org/Köln",
    "2026-05-01",
]
_KEYS = ["x-trace", "Content Type", "7", "owner"]
_SCALARS = {"boolean": [True, False], "null": [None], "integer": [1, 7, 250, -3], "number": [48.8566141, 2, 1e-07]}


def _guess(schema, root, chance, depth):
    if not isinstance(schema, dict) or depth > 6:
        return None
    if "$ref" in schema:
        return _guess(referred(schema["$ref"], root), root, chance, depth + 1)
    if "const" in schema or "enum" in schema:
        return chance.choice(schema.get("enum") or [schema.get("const")])
    parts = [*schema.get("allOf", []), *(chance.choice(schema[key]) for key in ("anyOf", "oneOf") if key in schema)]
    values = [_guess(part, root, chance, depth) for part in parts]
    if parts and "properties" not in schema and not all(isinstance(value, dict) for value in values):
        return values[0]
    kinds = schema.get("type") or ("object" if parts or "properties" in schema else ["string", "integer", "object"])
    kind = chance.choice(kinds) if isinstance(kinds, list) else kinds
    if kind == "object":
        listed, others = schema.get("properties", {}), schema.get("additionalProperties", "properties" not in schema)
        names = [name for name in listed if name in schema.get("required", ()) or chance.random() < 0.5]
        names += chance.sample(_KEYS, chance.randint(0, 2)) if others and not parts else []
        chance.shuffle(names)
        other = others if isinstance(others, dict) else _TEXT
        members = {name: _guess(listed.get(name, other), root, chance, depth + 1) for name in names}
        return members | {name: member for value in values for name, member in value.items()}
    if kind == "array":
        items = schema.get("prefixItems") or schema.get("items", {})
        items = items if isinstance(items, list) else [items] * chance.randint(0, 2)
        return [_guess(item, root, chance, depth + 1) for item in items]
    return chance.choice(_SCALARS.get(kind, _TEXTS))


def valid_values(schema, count, seed=0):
    """Up to `count` values that a validator accepts. Their keys come in any order, and their strings need escapes."""
    chance, validator = random.Random(seed), validators.validator_for(schema, Draft202012Validator)(schema)
    found = []
    for _ in range(100 * count):
        if validator.is_valid(value := _guess(schema, schema, chance, 0)) and value not in found:
            found.append(value)
        if len(found) == count:
            break
    return found
