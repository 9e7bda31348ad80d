"""Checks a finished tool call against its tool's schema, for metrics and logs. The client gets it either way."""

from collections.abc import Iterator
from typing import Any, Literal

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from deployments.contracts.json_text import read_json
from deployments.contracts.request import Tool

Outcome = Literal["valid", "unknown_tool", "invalid_json", "schema_miss", "unchecked"]

_PATTERN_SECONDS = 0.05


def _pattern(_validator: Any, pattern: str, value: Any, _schema: Any) -> Iterator[ValidationError]:
    """The `pattern` keyword with a timeout. A client's pattern can run for ever, and `re` cannot be interrupted."""
    if isinstance(value, str) and not regex.search(pattern, value, timeout=_PATTERN_SECONDS):
        yield ValidationError("The pattern does not match.")


_Validator = validators.extend(Draft202012Validator, {"pattern": _pattern})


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
        # With an empty registry, a `$ref` to a URL fails instead of being fetched.
        error = next(_Validator(tool.parameters, registry=Registry()).iter_errors(value), None)
    except Exception:  # A broken schema can fail in any way.
        return "unchecked", ""
    return ("valid", "") if error is None else ("schema_miss", "/".join(map(str, error.absolute_schema_path)))
