"""Writes tool calls as text in a family's syntax."""

import json
from typing import Any

from deployments.families.calls import BareArguments, Calls, Envelope, TaggedArguments, id_in_name


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _tagged(form: TaggedArguments, arguments: dict[str, Any]) -> str:
    lines = []
    for key, value in arguments.items():
        wanted = ("schema", "string" if isinstance(value, str) else "json")
        opener = next((marker for marker, typing in form.before_value.items() if typing in wanted), "")
        gap = " " if opener[:1].isalpha() else ""
        text = value if isinstance(value, str) else _json(value)
        lines.append(
            f"{form.before_key}{key}{form.after_key}{gap}{opener}{form.frame}{text}{form.frame}{form.after_value}"
        )
    return "\n".join(lines)


def _bare(value: Any, quote: str) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_bare(item, quote)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_bare(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else _json(value)


def _call(syntax: Calls, index: int, name: str, arguments: dict[str, Any]) -> str:
    form = syntax.arguments
    if isinstance(form, Envelope):
        body = _json({"name": name, form.key: arguments})
    else:
        body = (id_in_name(name, index) if syntax.ids == "in_name" else name) + "".join(syntax.after_name)
        if isinstance(form, TaggedArguments):
            body += _tagged(form, arguments)
        else:
            body += _bare(arguments, form.quote) if isinstance(form, BareArguments) else _json(arguments)
    return "".join((*syntax.opening, body, *syntax.closing))


def spell_calls(syntax: Calls, calls: list[tuple[str, dict[str, Any]]]) -> str:
    before, after = map("".join, syntax.section or ((), ()))
    texts = [_call(syntax, index, name, arguments) for index, (name, arguments) in enumerate(calls)]
    separator = "\n" if syntax.separator is None else syntax.separator
    if syntax.per_section == "one":
        return separator.join(before + text + after for text in texts)
    return before + separator.join(texts) + after
