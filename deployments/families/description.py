"""A family as plain data: what `baton check` prints as YAML, and what the setting `family` takes."""

from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from types import NoneType
from typing import Any, get_args, get_type_hints

import msgspec

from deployments.families import FAMILIES
from deployments.families.base import Answer, Family, Reasoning
from deployments.families.calls import (
    ARGUMENTS,
    NAME,
    BareArguments,
    Calls,
    Envelope,
    JsonArguments,
    PythonArguments,
    TaggedArguments,
)

_FORMS: dict[str, type] = {
    "json": JsonArguments,
    "envelope": Envelope,
    "tagged": TaggedArguments,
    "bare": BareArguments,
    "python": PythonArguments,
}
_FORM_NAMES = {form: name for name, form in _FORMS.items()}
_NESTED: dict[str, type] = {"reasoning": Reasoning, "answer": Answer, "calls": Calls}
_FOR_RECOGNITION = ("clues", "model_types", "call_variants")
_MAY_BE_BLANK = ("frame", "separator", "opening", "after_name", "closing", "section", "joint")
_LONGEST_TEXT = 256


def describe(table: Any) -> dict[str, Any]:
    """The fields of a family, or of a part of one, that differ from their defaults."""
    described: dict[str, Any] = {"form": _FORM_NAMES[type(table)]} if type(table) in _FORM_NAMES else {}
    for field in fields(table):
        value = getattr(table, field.name)
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if value == default or field.name in _FOR_RECOGNITION:
            continue
        if field.name == "tool_variables":
            described[field.name] = next(name for name, each in FAMILIES.items() if each.tool_variables is value)
        else:
            described[field.name] = describe(value) if is_dataclass(value) else msgspec.to_builtins(value)
    return described


def read_description(description: Mapping[str, Any]) -> Family:
    """Raises `ValueError` with the path of the field that is wrong."""
    family: Family = _read(Family, {**description, "name": description.get("name") or "custom"}, "")
    if (family.layout == "messages") != bool(family.joint and family.joint[0].strip()):
        raise ValueError("`joint` must begin with a marker if `layout` is messages, and is not used otherwise")
    form = family.calls.arguments
    if isinstance(form, Envelope) and not (NAME in form.text and ARGUMENTS in form.text and form.text.endswith("}")):
        raise ValueError(f"`calls.arguments.shape` must be an object with {NAME} and {ARGUMENTS} in it")
    if isinstance(form, TaggedArguments) and form.after_value.startswith("{key}"):
        raise ValueError("`calls.arguments.after_value` must begin with a marker")
    return family


def _read(kind: type, given: Any, path: str) -> Any:
    if not isinstance(given, Mapping):
        raise ValueError(f"`{path.rstrip('.')}` must be a mapping")
    known = {field.name: field for field in fields(kind) if field.name not in _FOR_RECOGNITION}
    if unknown := [key for key in given if key not in known]:
        raise ValueError(f"`{path}{unknown[0]}` is none of {', '.join(known)}")
    hints = get_type_hints(kind)
    # A null stands for the default, unless it means something of its own.
    kept = {
        key: value
        for key, value in given.items()
        if value != known[key].default and (value is not None or NoneType in get_args(hints[key]))
    }
    for name, field in known.items():
        if name not in kept and field.default is MISSING and field.default_factory is MISSING:
            raise ValueError(f"`{path}{name}` is missing")
    return kind(**{key: _value(key, value, hints[key], path) for key, value in kept.items()})


def _value(key: str, value: Any, hint: Any, path: str) -> Any:
    if key in _NESTED:
        return _read(_NESTED[key], value, f"{path}{key}.")
    if key == "arguments":
        if not isinstance(value, Mapping) or str(value.get("form")) not in _FORMS:
            raise ValueError(f"`{path}{key}.form` must be one of {', '.join(_FORMS)}")
        return _read(_FORMS[value["form"]], {k: v for k, v in value.items() if k != "form"}, f"{path}{key}.")
    if key == "tool_variables":
        if str(value) not in FAMILIES:
            raise ValueError(f"`{key}` must name the built-in family whose way of declaring tools is wanted")
        return FAMILIES[value].tool_variables
    try:
        converted = msgspec.convert(value, hint)
    except msgspec.ValidationError as error:
        raise ValueError(f"`{path}{key}` is wrong: {error}") from None
    _check_texts(converted, key, path)
    return converted


def _check_texts(value: Any, key: str, path: str) -> None:
    if isinstance(value, str):
        if len(value) > _LONGEST_TEXT or not (value.strip() or key in _MAY_BE_BLANK):
            raise ValueError(f"each text in `{path}{key}` must be a marker of at most {_LONGEST_TEXT} characters")
    elif isinstance(value, tuple | Mapping):
        for item in value.items() if isinstance(value, Mapping) else value:
            _check_texts(item, key, path)
