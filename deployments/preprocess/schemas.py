"""Refuses a request whose response format or strict tool is not a valid JSON schema."""

from collections.abc import Hashable, Iterator
from functools import cache
from typing import Any

from jsonschema import Draft7Validator, ValidationError, validators
from jsonschema_specifications import REGISTRY as META_SCHEMAS  # type: ignore[import-untyped]
from referencing import Registry
from referencing.jsonschema import specification_with

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Constraints, Tool
from deployments.runtime.deadline import check_deadline
from deployments.runtime.memory import Cache, digest_of

_faults: Cache[bytes, str] = Cache("schemas")
"""An agent sends the same schemas with every turn."""


def _hashable(value: Any) -> Hashable:
    """A key that is equal for values that JSON Schema calls equal: 1 equals 1.0, but not true."""
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return (bool, value) if isinstance(value, bool) else value


def _unique_items(_validator: Any, is_required: bool, value: Any, _schema: Any) -> Iterator[ValidationError]:
    """Replaces the library's keyword, which compares every pair of objects and cannot be interrupted."""
    if is_required and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
        yield ValidationError(f"{value!r} has non-unique elements")


def _without_dialect(schema: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key != "$schema"}


@cache
def _meta_validator(draft: Any) -> Any:
    """A validator of schemas in this draft that obeys the request's deadline. A large schema can take minutes."""

    def checked_type(*arguments: Any) -> Any:
        check_deadline()  # A meta-schema tests the type of nearly every value.
        return draft.VALIDATORS["type"](*arguments)

    # On entering a meta-schema that has `$schema`, the library would switch back to its own validator class.
    registry: Registry[Any] = Registry().with_resources(
        (uri, specification_with(meta.contents["$schema"]).create_resource(_without_dialect(meta.contents)))
        for uri, meta in META_SCHEMAS.items()
    )
    extended = validators.extend(draft, {"type": checked_type, "uniqueItems": _unique_items})
    # There is no format checker, because patterns are for xgrammar to judge and not for `re`.
    return extended(_without_dialect(draft.META_SCHEMA), registry=registry.crawl())


def _fault(schema: Any) -> str:
    """What is wrong with a schema, or the empty string."""
    try:
        # Without `$schema`, the older draft also accepts what most generators of schemas write.
        draft = validators.validator_for(schema, default=Draft7Validator)
        error = next(_meta_validator(draft).iter_errors(schema), None)
    except (AttributeError, TypeError):
        return "`$schema` must be a string"
    return "" if error is None else f"{error.message[:200]} at {error.json_path[:200]}"


def _check(schema: Any, param: str) -> None:
    if (fault := _faults.get(key := digest_of(schema))) is None:
        _faults.put(key, fault := _fault(schema))
    if fault:
        raise InvalidRequest(f"`{param}` is not a valid JSON schema: {fault}.", param)


def check_schemas(constraints: Constraints, tools: list[Tool]) -> None:
    if constraints.format is not None and constraints.format.kind == "json_schema":
        _check(constraints.format.value, constraints.format.param)
    for index, tool in enumerate(tools):
        if tool.strict:
            _check(tool.parameters, tool.param or f"tools[{index}]")
