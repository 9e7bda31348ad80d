"""Checks the model's tool calls against their schemas, for the log and the metrics. The client gets each call as it is.

A client's schema can make a check run for ever. So each keyword looks at the deadline, and no pattern goes to `re`,
which cannot be interrupted and keeps all other threads waiting.
"""

import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from deployments.contracts.events import CheckedCall
from deployments.contracts.json_text import read_json
from deployments.contracts.request import Tool
from deployments.postprocess.parser.parts import ParsedCall
from deployments.runtime.deadline import check_deadline, deadline

Outcome = Literal["valid", "unknown_tool", "invalid_json", "schema_miss", "unchecked"]
Errors = Iterator[ValidationError]

CHECK_S = 0.25
"""For all the calls of one choice."""
_PATTERN_S = 0.05
_MAX_PATTERN_SIZE = 100_000
_REPEATS = re.compile(r"\{(\d+)")


def _matches(pattern: str, text: str) -> bool:
    check_deadline()
    # Compiling has no timeout, and writes out counted repeats.
    if len(pattern) * math.prod(max(int(count), 1) for count in _REPEATS.findall(pattern)) > _MAX_PATTERN_SIZE:
        raise TimeoutError
    return bool(regex.search(pattern, text, timeout=_PATTERN_S, concurrent=True))


def _pattern(_validator: Any, pattern: str, value: Any, _schema: Any) -> Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError("The pattern does not match.")


def _pattern_properties(validator: Any, patterns: dict[str, Any], value: Any, _schema: Any) -> Errors:
    for key in value if isinstance(value, dict) else ():
        for pattern in (pattern for pattern in patterns if _matches(pattern, key)):
            yield from validator.descend(value[key], patterns[pattern], path=key, schema_path=pattern)


def _additional_properties(validator: Any, additional: Any, value: Any, schema: dict[str, Any]) -> Errors:
    patterns, known = schema.get("patternProperties", ()), schema.get("properties", ())
    for key in value if isinstance(value, dict) else ():
        if key not in known and not any(_matches(pattern, key) for pattern in patterns):
            yield from validator.descend(value[key], additional, path=key)


def _within_deadline(keyword: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*arguments: Any) -> Any:
        check_deadline()
        return keyword(*arguments)

    return checked


_OWN: dict[str, Callable[..., Any]] = {
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
}
_Validator = validators.extend(
    Draft202012Validator,
    {name: _within_deadline(check) for name, check in (Draft202012Validator.VALIDATORS | _OWN).items()},
)


def _without_dialect(schema: dict[str, Any]) -> dict[str, Any]:
    """At a `$schema`, the library would switch back to its own keywords."""
    return {key: value for key, value in schema.items() if key != "$schema" or not isinstance(value, str)}


def check_call(name: str, arguments: str, tools: list[Tool]) -> tuple[Outcome, str]:
    """Return the outcome and, if the schema is violated, the path of the keyword. Neither holds the model's text."""
    tool = next((tool for tool in tools if tool.name == name), None)
    if tool is None:
        return "unknown_tool", ""
    try:
        value = read_json(arguments)
    except ValueError:
        return "invalid_json", ""
    try:
        check_deadline()
        text = json.dumps(tool.parameters)
        if '"unevaluatedProperties"' in text and '"patternProperties"' in text:  # The library would use `re` for these.
            return "unchecked", ""
        schema = json.loads(text, object_hook=_without_dialect) if '"$schema"' in text else tool.parameters
        # With an empty registry, a `$ref` to a URL fails instead of being fetched.
        error = next(_Validator(schema, registry=Registry()).iter_errors(value), None)
    except Exception:  # A broken schema can fail in any way.
        return "unchecked", ""
    return ("valid", "") if error is None else ("schema_miss", "/".join(map(str, error.absolute_schema_path)))


def check_calls(calls: list[ParsedCall], tools: list[Tool], is_last_cut: bool) -> list[CheckedCall]:
    """The token limit may have cut the last call off, which is no fault of its form."""
    names, checked = {tool.name for tool in tools}, []
    with deadline(CHECK_S):
        for call in calls:
            is_cut = is_last_cut and call is calls[-1]
            outcome, keyword = ("cut_off", "") if is_cut else check_call(call.name, "".join(call.arguments), tools)
            checked.append(CheckedCall(call.id, call.name if call.name in names else "", outcome, keyword[:200]))
    return checked
