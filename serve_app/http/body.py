"""Reading request bodies."""

import asyncio
import contextvars
from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, TypeVar

import msgspec
from pydantic import AfterValidator, BaseModel, ValidationError, ValidationInfo
from starlette.requests import Request

from deployments.contracts.errors import InvalidRequest, RequestTooLarge, Unavailable
from deployments.contracts.json_text import check_depth, read_json
from deployments.runtime.lanes import Lanes, is_over_share
from serve_app.errors import ClientLeft, RateLimited, TooSlow
from serve_app.http.auth import tenant_in
from serve_app.http.elements import with_raw_elements
from serve_app.http.headers import header
from serve_app.http.inner import OVERRIDES
from serve_app.settings.application import Settings
from serve_app.settings.validation import field_path, problem
from serve_app.telemetry import request_log

Body = TypeVar("Body", bound=BaseModel)
Result = TypeVar("Result")

MAX_BODY_BYTES = 32 * 2**20
MAX_ARRIVING_BYTES = 512 * 2**20
MAX_BRACKETS = 1_000_000
MAX_COMMAS = 2_000_000
MAX_SCHEMA_BYTES = 2**20
MAX_TOOLS = 2048
BODY_TIMEOUT_S = 120
_INLINE_BYTES = 256 * 2**10
_SHARED_INLINE_BYTES = 8 * 2**10
"""For one of several keys. A body of tiny messages takes a millisecond for each kilobyte."""
_ONE_THREAD_BYTES = 2 * 2**20
_PARSED_WHOLE_BYTES = 8 * 2**10
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"{[,"))

_one_thread = ThreadPoolExecutor(1, "body")
"""Agents' bodies take turns in it, because every further thread makes the streams wait longer for the GIL."""
_lanes = Lanes(1)
_arriving: Counter[str | None] = Counter()
"""By key, the size of the bodies that this process is receiving or parsing."""


def _bounded(value: dict[str, Any]) -> dict[str, Any]:
    if len(msgspec.json.encode(value)) > MAX_SCHEMA_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_SCHEMA_BYTES // 2**20} MiB")
    return value


def _not_too_deep(value: dict[str, Any]) -> dict[str, Any]:
    check_depth(value)
    return value


JsonObject = Annotated[dict[str, Any], AfterValidator(_not_too_deep)]
Schema = Annotated[JsonObject, AfterValidator(_bounded)]


def _too_large() -> RequestTooLarge:
    return RequestTooLarge(f"The request body is larger than the limit of {MAX_BODY_BYTES // 2**20} MiB.")


def _check_room(tenant: str | None) -> None:
    if tenant and is_over_share(_arriving[tenant], _arriving.total(), MAX_ARRIVING_BYTES):
        raise RateLimited("This key has its share of the large requests that the server can read at once.")
    if _arriving.total() > MAX_ARRIVING_BYTES:
        raise Unavailable("The server is overloaded with large requests.")


async def _receive(request: Request, raw: bytearray, tenant: str | None) -> None:
    if (declared := header(request.scope, b"content-length") or "").isdecimal() and int(declared[:20]) > MAX_BODY_BYTES:
        raise _too_large()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            has_more = True
            while has_more:
                if (message := await request.receive())["type"] == "http.disconnect":
                    raise ClientLeft("The client left before it had sent the whole body.")
                chunk, has_more = message.get("body", b""), message.get("more_body", False)
                raw += chunk
                _arriving[tenant] += len(chunk)
                if len(raw) > MAX_BODY_BYTES:
                    raise _too_large()
                if len(raw) > _INLINE_BYTES:
                    _check_room(tenant)
    except TimeoutError:
        raise TooSlow(f"The request body did not arrive within {BODY_TIMEOUT_S} s.") from None


async def read_body(
    request: Request,
    read: Callable[[dict[str, Any]], Result],
    may_be_empty: bool = False,
    arrays: Collection[str] = (),
    is_kept: bool = False,
) -> Result:
    """Pass the body's JSON object to `read`, whatever its content type. A large one is read in a thread.

    The elements of the fields in `arrays` may be left unparsed, so `read` must pass them to an `ElementReader`.
    A body that `is_kept` in the store without ever being a prompt counts as one token for every four bytes.
    """
    raw, tenant = bytearray(), tenant_in(request.scope)

    def work() -> Result:
        data = {} if may_be_empty and not raw else json_object(raw, arrays)
        if (entry := request_log.current.get()) and entry.capture:
            entry.capture.body = raw
        return read(data | overrides if (overrides := request.scope.get(OVERRIDES)) else data)

    try:
        await _receive(request, raw, tenant)
        if is_kept:
            await request_log.reserve(len(raw) // 4)
        if tenant and len(raw) > _SHARED_INLINE_BYTES:
            return await _lanes.in_thread(tenant, work)
        if len(raw) <= _INLINE_BYTES:
            return work()
        threads = _one_thread if len(raw) <= _ONE_THREAD_BYTES else None  # A huge body must not hold up the others.
        return await asyncio.get_running_loop().run_in_executor(threads, contextvars.copy_context().run, work)
    finally:
        _arriving[tenant] -= len(raw)


def json_object(raw: bytes | bytearray, arrays: Collection[str] = ()) -> dict[str, Any]:
    if not raw or raw.isspace():
        raise InvalidRequest("The request body is empty. It must be a JSON object.")
    # An empty array or object takes twenty times its size in memory once parsed. Brackets inside strings are counted
    # too, which avoids parsing the body.
    structure = raw.translate(None, _NOT_STRUCTURE) if len(raw) > MAX_BRACKETS else b""
    commas = structure.count(b",")
    if len(structure) - commas > MAX_BRACKETS:
        raise RequestTooLarge(f"The request body has more than the limit of {MAX_BRACKETS:,} opening brackets.")
    if commas > MAX_COMMAS:  # Parsing keeps all other threads waiting, for a time that grows with the values.
        raise RequestTooLarge(f"The request body has more than the limit of {MAX_COMMAS:,} commas.")
    # An element that is left unparsed takes as much as an empty object, so the same limit applies to their number.
    may_split = arrays and len(raw) > _PARSED_WHOLE_BYTES and commas <= MAX_BRACKETS
    if may_split and (split := with_raw_elements(raw, arrays)) is not None:
        return split
    try:
        value = read_json(raw)
    except ValueError as error:
        raise InvalidRequest(f"The request body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InvalidRequest("The request body must be a JSON object.")
    return value


def replaces_media(info: ValidationInfo) -> bool:
    """For a validator: whether the operator wants a notice, in any turn, for media that cannot be shown."""
    return isinstance(info.context, Settings) and info.context.replace_media


def validated(
    schema: type[Body], data: dict[str, Any], settings: Settings | None = None, *, under: tuple[str | int, ...] = ()
) -> Body:
    """Validates `data`, or raises an `InvalidRequest` that names the field. `under` is its path in the body."""
    try:
        return schema.model_validate(data, context=settings)
    except ValidationError as failure:
        error = failure.errors(include_url=False)[0]
        param = field_path([*under, *error["loc"]])[:200]
        raise InvalidRequest(f"`{param}` {problem(error)}.", param) from None
