"""Merges the schemas that one value must all satisfy. xgrammar reads only one of them, and forbids what the others add.

The result allows at least every value that all of them allow. Where two disagree on a keyword, either one is kept.
"""

from typing import Any

Schema = dict[str, Any]

UNIONS = ("anyOf", "oneOf")
MAY_HAVE_OTHERS = "x-may-have-others"
"""Marks an object for which a schema that was dropped may have listed more properties."""

_ITEMS = {"items", "prefixItems", "additionalItems"}
_ONLY_ONE = {"$ref", *UNIONS}


def types_of(schema: Schema) -> list[Any]:
    kinds = schema.get("type", [])
    return kinds if isinstance(kinds, list) else [kinds]


def members_of(schema: Schema, keyword: str) -> Schema:
    return found if isinstance(found := schema.get(keyword), dict) else {}


def listed(schema: Schema, keyword: str) -> list[Any]:
    return found if isinstance(found := schema.get(keyword), list) else []


def merged(one: Schema, other: Schema) -> Schema:
    if other.keys() & _ITEMS:  # These keywords depend on each other.
        one = {key: value for key, value in one.items() if key not in _ITEMS}
    both = one | other
    for keyword in one.keys() & other.keys() & {"properties", "patternProperties"}:
        first, second = members_of(one, keyword), members_of(other, keyword)
        shared = {name: {"allOf": [first[name], second[name]]} for name in first.keys() & second.keys()}
        both[keyword] = first | second | shared
    if "required" in both:
        both["required"] = listed(one, "required") + listed(other, "required")
    if one.get("additionalProperties") is False:
        both["additionalProperties"] = False
    if "unevaluatedProperties" in one.keys() & other.keys():  # The inner one leaves nothing for the outer one.
        both["unevaluatedProperties"] = any(each["unevaluatedProperties"] is not False for each in (one, other))
    if common := [kind for kind in types_of(one) if kind in types_of(other)]:
        integers = [kind for kind in types_of(one) + types_of(other) if kind == "integer" and "number" not in common]
        both["type"] = common + integers
    if one.keys() & other.keys() & _ONLY_ONE:
        both[MAY_HAVE_OTHERS] = True
    return both
