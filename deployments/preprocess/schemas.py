"""Refusing a schema that must hold but is not one."""

import json
from functools import lru_cache
from typing import Any

from jsonschema import Draft7Validator, SchemaError, validators

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Constraints, Tool


@lru_cache(maxsize=256)  # An agent sends the same schemas with every turn.
def _fault(text: str) -> str | None:
    schema = json.loads(text)
    try:
        # Without `$schema`, the older draft also accepts what most generators of schemas write.
        draft: Any = validators.validator_for(schema, default=Draft7Validator)
        draft.check_schema(schema, format_checker=None)  # Patterns are for xgrammar to judge, not for `re`.
    except SchemaError as error:
        return f"{error.message[:200]} at {error.json_path[:200]}"
    except (AttributeError, TypeError):
        return "`$schema` must be a string"
    return None


def _check(schema: Any, param: str) -> None:
    if fault := _fault(json.dumps(schema)):
        raise InvalidRequest(f"`{param}` is not a valid JSON schema: {fault}.", param)


def check_schemas(constraints: Constraints, tools: list[Tool]) -> None:
    if constraints.format is not None and constraints.format.kind == "json_schema":
        _check(constraints.format.value, constraints.format.param)
    for index, tool in enumerate(tools):
        if tool.strict:
            _check(tool.parameters, tool.param or f"tools[{index}]")
