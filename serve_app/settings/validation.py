"""Pydantic helpers for both settings and request bodies: they treat null as unset, and word validation errors."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, model_validator
from pydantic_core import CoreSchema, ErrorDetails


def _fail_fast(schema: Any) -> None:
    """Make every list and dict in a schema stop at its first invalid item.

    Only the first error is reported, and collecting one for each of a million wrong items would take gigabytes.
    """
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        schema = [part for key, part in schema.items() if key not in ("default", "metadata")]
    for part in schema if isinstance(schema, list | tuple) else ():
        _fail_fast(part)


class Lenient(BaseModel):
    """A model in which null means that a field was not set."""

    model_config = ConfigDict(allow_inf_nan=False)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        _fail_fast(schema := handler(source))
        return schema

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict) and None in data.values():
            return {key: value for key, value in data.items() if value is not None}
        return data


def field_path(location: Sequence[str | int]) -> str:
    """Write the location of a Pydantic error as a path, such as `messages[0].role`."""
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in location if part != "[key]")
    return "".join(parts).removeprefix(".")


def problem(error: ErrorDetails) -> str:
    """What is wrong with a field, worded to follow its name."""
    if error["type"] == "missing":
        return "is required"
    if error["type"] == "value_error":
        return f"is wrong: {error['msg'].removeprefix('Value error, ')}"
    wanted = "should be an object" if error["type"] == "model_type" else error["msg"][0].lower() + error["msg"][1:]
    value = error["input"]
    given = f", but is {repr(value)[:80]}" if isinstance(value, str | int | float) else ""
    if wanted.startswith(("input should", "should")):
        return wanted.removeprefix("input ") + given
    return f"is wrong: {wanted}"
