"""Reading the long arrays of a request body, such as `messages`, at the cost of what is new in them.

An agent resends its history with every turn. So the elements of such an array are left as their JSON bytes, and one
that this replica has converted before is known by the hash of those bytes. Only the server computes hashes, so a client
can reach no entry whose text it has not sent itself.
"""

from collections.abc import Callable, Collection
from hashlib import sha256
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw
from pydantic import GetPydanticSchema, SkipValidation

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.json_text import read_json
from deployments.runtime.memory import Cache, size_of
from serve_app.telemetry import request_log

Converted = TypeVar("Converted")

_split = msgspec.json.Decoder(dict[str, list[Raw] | dict[str, Any] | str | int | float | bool | None]).decode


def with_raw_elements(body: bytes | bytearray, arrays: Collection[str]) -> dict[str, Any] | None:
    """Parse a JSON object, except for the elements of the named arrays. Return None if that is not plain JSON."""
    try:
        return {
            key: list(map(msgspec.json.decode, value)) if isinstance(value, list) and key not in arrays else value
            for key, value in _split(body).items()
        }
    except (ValueError, RecursionError):
        return None


def elements_of(schema: Any) -> GetPydanticSchema:
    """Annotates a list whose elements an `ElementReader` validates. `schema` describes them in `/openapi.json`."""
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(list[SkipValidation[schema]]))


def parsed(element: Any, field: str, index: int) -> Any:
    """An element's JSON value, whether or not it was left as bytes."""
    try:
        return read_json(bytes(element)) if type(element) is Raw else element
    except ValueError as error:
        raise InvalidRequest(f"The request body is not valid JSON in `{field}[{index}]`: {error}.") from None


class ElementReader(Generic[Converted]):
    """Converts the elements of one field. What it returns is shared between requests, so nothing may change it."""

    def __init__(
        self,
        field: str,
        convert: Callable[[Any, int], Converted],
        *,
        cache_name: str = "messages",
        by_position: bool = False,
    ) -> None:
        """`convert` gets an element and its index. Set `by_position` if its result, not just an error, has that."""
        self._field = field
        self._convert = convert
        self._by_position = by_position
        self._cache: Cache[bytes, Converted] = Cache(cache_name)

    def read(self, elements: list[Any]) -> list[Converted]:
        results, owner = [], request_log.key().encode()  # An element may hold what only one key can open.
        for index, element in enumerate(elements):
            if type(element) is not Raw:  # A small body is parsed whole, and leaves nothing in the cache.
                results.append(self._convert(element, index))
                continue
            key = sha256(element).digest() + (index.to_bytes(4) if self._by_position else b"") + owner
            if (result := self._cache.get(key)) is None:
                result = self._convert(parsed(element, self._field, index), index)
                self._cache.put(key, result, size_of(result, is_sent=True))
            results.append(result)
        return results
