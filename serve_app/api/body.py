"""Reading request bodies."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ValidationError, ValidationInfo
from starlette.requests import Request

from deployments.contracts.errors import InvalidRequest, RequestTooLarge
from deployments.json_text import check_depth, read_json
from serve_app.settings import Settings
from serve_app.validation import field_path, problem

Body = TypeVar("Body", bound=BaseModel)
Result = TypeVar("Result")

MAX_BODY_BYTES = 32 * 2**20
_INLINE_BYTES = 256 * 2**10


def _not_too_deep(value: dict[str, Any]) -> dict[str, Any]:
    check_depth(value)
    return value


JsonObject = Annotated[dict[str, Any], AfterValidator(_not_too_deep)]


async def read_body(request: Request, read: Callable[[dict[str, Any]], Result], may_be_empty: bool = False) -> Result:
    """Pass the body's JSON object to `read`, whatever its content type. A large one is read in a thread."""
    raw = bytearray()
    async for chunk in request.stream():
        raw += chunk
        if len(raw) > MAX_BODY_BYTES:
            raise RequestTooLarge(f"The request body is larger than the limit of {MAX_BODY_BYTES // 2**20} MiB.")

    def work() -> Result:
        return read({} if may_be_empty and not raw else json_object(bytes(raw)))

    return work() if len(raw) <= _INLINE_BYTES else await asyncio.to_thread(work)


def json_object(raw: bytes) -> dict[str, Any]:
    if not raw.strip():
        raise InvalidRequest("The request body is empty. It must be a JSON object.")
    try:
        value = read_json(raw)
    except ValueError as error:
        raise InvalidRequest(f"The request body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InvalidRequest("The request body must be a JSON object.")
    return value


def replaces_media(info: ValidationInfo) -> bool:
    """For a validator: whether the operator wants a notice in place of an image in any turn."""
    return isinstance(info.context, Settings) and info.context.replace_media


def validated(
    schema: type[Body], data: dict[str, Any], settings: Settings | None = None, *, under: tuple[str | int, ...] = ()
) -> Body:
    """`under` is the place of `data` in the body."""
    try:
        return schema.model_validate(data, context=settings)
    except ValidationError as failure:
        error = failure.errors(include_url=False)[0]
        param = field_path([*under, *error["loc"]])[:200]
        raise InvalidRequest(f"`{param}` {problem(error)}.", param) from None
