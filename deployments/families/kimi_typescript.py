"""Kimi K2.5's tool declarations: the TypeScript that its template expects in `tools_ts_str`.

The output must equal the publisher's encoder's byte for byte, oddities included, because the
model was trained on it. If any schema cannot be written, the template prints all tools as JSON.
"""

import json
from typing import Any

_STEP = "  "
_NUMBER_LIMITS = ("maximum", "minimum")
_LIMITS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": _NUMBER_LIMITS,
    "integer": _NUMBER_LIMITS,
    "array": ("maxItems", "minItems"),
}
_LISTED_TYPES = {
    **{name: name for name in ("string", "number", "boolean", "null")},
    **{"integer": "number", "object": "{}", "array": "Array<any>"},
}
_ENUM_TYPES: dict[str, type | tuple[type, ...]] = {
    "string": str,
    "number": (int, float),
    "integer": int,
    "boolean": bool,
}


class _Unwritable(Exception):
    pass


def tool_variables(tools: list[dict[str, Any]], template: str) -> dict[str, Any]:
    if "tools_ts_str" not in template:
        return {"tools": tools}
    return {"tools": _sorted(tools), "tools_ts_str": typescript(tools)}


def typescript(tools: list[dict[str, Any]]) -> str | None:
    """None if a schema cannot be written."""
    functions = [tool["function"] for tool in _sorted(tools) if tool.get("type") == "function" and tool.get("function")]
    try:
        blocks = "\n".join(_Function().block(function) for function in functions)
    except (_Unwritable, AttributeError, KeyError, TypeError):  # The last three: a keyword holds the wrong type.
        return None
    return f"# Tools\n\n## functions\nnamespace functions {{\n{blocks}\n}}\n" if functions else ""


def _sorted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value)}
    return [_sorted(item) for item in value] if isinstance(value, list) else value


def _comment(text: str, indent: str = "") -> str:
    return "\n".join(f"{indent}// {line}" if line else "" for line in text.split("\n"))


def _doc(schema: Any, indent: str) -> str:
    if not isinstance(schema, dict):
        return ""
    doc = _comment(schema["description"], indent) + "\n" if schema.get("description") else ""
    kind = schema.get("type")
    is_plain = isinstance(kind, str) and not schema.keys() & {"$ref", "anyOf", "enum"}
    if is_plain and (limits := [f"{key}: {schema[key]}" for key in _LIMITS.get(str(kind), ()) if key in schema]):
        doc += f"{indent}// {', '.join(limits)}\n"
    return doc


def _required(schema: dict[str, Any]) -> Any:
    """The required names, as a set if they are a list, so that writing a large schema takes linear time."""
    required = schema.get("required", ())
    return {name for name in required if isinstance(name, str)} if isinstance(required, list) else required


def _enum(schema: dict[str, Any]) -> str:
    if "type" in schema:
        kind = schema["type"]
        if isinstance(kind, list):
            if len(kind) != 1 and (len(kind) != 2 or "null" not in kind):
                raise _Unwritable
            kind = kind[-1] if kind[0] == "null" else kind[0]
        elif not isinstance(kind, str):
            raise _Unwritable
        if any(value is not None and not isinstance(value, _ENUM_TYPES.get(kind, object)) for value in schema["enum"]):
            raise _Unwritable
    return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in schema["enum"])


class _Function:
    """Writing a schema also walks it, in the order in which the publisher's encoder registers definitions."""

    def __init__(self) -> None:
        self._definitions: dict[str, Any] = {}
        self._refers_to_root = False

    def block(self, function: dict[str, Any]) -> str:
        parameters = function.get("parameters") or {}
        root = self._object(parameters, "")
        refers_to_root, definitions = self._refers_to_root, dict(self._definitions)
        parts = []
        if refers_to_root:
            root = "parameters"
            fields = self._quiet()._fields(parameters, _STEP)
            parts.append("interface parameters " + _braces(list(fields.values()), ""))
        for name, schema in definitions.items():
            above = _comment(schema["description"]) + "\n" if schema.get("description") else ""
            parts.append(f"{above}interface {name} {self._type(schema, '')}")
        if function.get("description"):
            parts.append(_comment(function["description"]))
        parts.append(f"type {function.get('name', 'function')} = (_: {root}) => any;")
        return "\n".join(parts)

    def _quiet(self) -> "_Function":
        """A copy for writing a schema again, whose registrations are thrown away."""
        copy = _Function()
        copy._definitions = dict(self._definitions)
        return copy

    def _type(self, schema: Any, indent: str) -> str:
        if isinstance(schema, bool) or schema == {}:
            return "null" if schema is False else "any"
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join([self._type(member, indent) for member in schema["anyOf"]])
        if "enum" in schema:
            return _enum(schema)
        kind = schema["type"]
        if isinstance(kind, list):
            return " | ".join(_LISTED_TYPES[name] for name in kind)
        if kind == "object":
            return self._object(schema, indent)
        if kind == "array":
            return self._array(schema.get("items"), indent)
        return "number" if kind == "integer" else str(kind)

    def _reference(self, target: str) -> str:
        if target == "#":
            self._refers_to_root = True
            return "parameters"
        name = target.rpartition("/")[2]
        if not target.startswith("#/$defs/") or not isinstance(self._definitions[name], dict):
            raise _Unwritable
        return name

    def _array(self, items: Any, indent: str) -> str:
        if not items:
            return "Array<any>"
        if doc := _doc(items, indent + _STEP):
            return f"Array<\n{doc}{indent}{_STEP}{self._type(items, indent + _STEP)}\n{indent}>"
        return f"Array<{self._type(items, indent)}>"

    def _object(self, schema: dict[str, Any], indent: str) -> str:
        inner = indent + _STEP
        self._definitions.update(schema.get("$defs", {}))
        others = []
        if (more := schema.get("additionalProperties")) is not None:
            others.append(f"{inner}[k: string]: {'never' if more is False else self._type(more, inner)}")
        fields = self._fields(schema, inner)
        required = _required(schema)
        return _braces(
            [fields[name] for name in sorted(fields, key=lambda name: name not in required)] + others, indent
        )

    def _fields(self, schema: dict[str, Any], indent: str) -> dict[str, str]:
        fields, required = {}, _required(schema)
        for name, member in schema.get("properties", {}).items():
            text = _doc(member, indent)
            if isinstance(member, dict) and (default := member.get("default")) is not None:
                shown = default if isinstance(default, int | float) else json.dumps(default, ensure_ascii=False)
                text += f"{indent}// Default: {shown}\n"
            mark = "" if name in required else "?"
            fields[name] = f"{text}{indent}{name}{mark}: {self._type(member, indent)}"
        return fields


def _braces(entries: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(entries) + f"\n{indent}}}" if entries else "{}"
