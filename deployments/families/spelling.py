"""Writes tool calls as text in a family's syntax."""

import json
import re
from typing import Any

from deployments.families.calls import (
    ARGUMENTS,
    ID,
    NAME,
    BareArguments,
    Calls,
    Envelope,
    PythonArguments,
    TaggedArguments,
    id_in_name,
)
from deployments.families.value_types import kind_of

VARIABLES = re.compile("(" + "|".join(map(re.escape, (NAME, ID, ARGUMENTS))) + ")")


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _tag(form: TaggedArguments, key: str, value: Any) -> str:
    kind = kind_of(value).replace("integer", "number")
    wanted = ("schema", kind, "string" if isinstance(value, str) else "json")
    opener = next((marker for marker, typing in form.before_value.items() if typing in wanted), "")
    gap = " " if opener[:1].isalpha() else ""
    if form.item_key and isinstance(value, dict | list):
        members = value.items() if isinstance(value, dict) else [(form.item_key, item) for item in value]
        text = "".join(_tag(form, *member) for member in members)
    else:
        text = value if isinstance(value, str) else _json(value)
    return f"{form.before_key}{key}{form.after_key}{gap}{opener}{form.frame}{text}{form.frame}{form.closer(key)}"


def _bare(value: Any, quote: str) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_bare(item, quote)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_bare(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else _json(value)


def _arguments(syntax: Calls, arguments: dict[str, Any]) -> str:
    match form := syntax.arguments:
        case TaggedArguments():
            return "\n".join(_tag(form, key, value) for key, value in arguments.items())
        case BareArguments():
            return _bare(arguments, form.quote)
        case PythonArguments():
            return "(" + ", ".join(f"{key}={_json(value)}" for key, value in arguments.items()) + ")"
    return _json(arguments)


def _call(syntax: Calls, index: int, name: str, arguments: dict[str, Any]) -> str:
    if isinstance(form := syntax.arguments, Envelope):
        body, name = form.text, _json(name)[1:-1]
    else:
        body = (id_in_name(NAME, index) if syntax.ids == "in_name" else NAME) + "".join(syntax.after_name) + ARGUMENTS
    call_id = f"{index:09}" if syntax.ids == "nine_characters" else str(index)
    values = {NAME: name, ID: call_id, ARGUMENTS: _arguments(syntax, arguments)}
    return VARIABLES.sub(lambda found: values[found[0]], "".join((*syntax.opening, body, *syntax.closing)))


def spell_calls(syntax: Calls, calls: list[tuple[str, dict[str, Any]]]) -> str:
    before, after = map("".join, syntax.section or ((), ()))
    texts = [_call(syntax, index, name, arguments) for index, (name, arguments) in enumerate(calls)]
    separator = "\n" if syntax.separator is None else syntax.separator
    if syntax.per_section == "one":
        return separator.join(before + text + after for text in texts)
    return before + separator.join(texts) + after
