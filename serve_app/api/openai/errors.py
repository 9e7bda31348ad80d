"""Errors in OpenAI's shape."""

from typing import Any

from starlette.responses import Response

from deployments.contracts.errors import (
    BatonError,
    ContextOverflow,
    InvalidRequest,
    ModelNotFound,
    RequestTooLarge,
    Unavailable,
)
from serve_app.api.responding import Json

_KINDS: dict[type[BatonError], tuple[int, str, str | None]] = {
    InvalidRequest: (400, "invalid_request_error", None),
    ContextOverflow: (400, "invalid_request_error", "context_length_exceeded"),
    ModelNotFound: (404, "invalid_request_error", "model_not_found"),
    RequestTooLarge: (413, "invalid_request_error", "request_too_large"),
    Unavailable: (503, "server_error", "server_is_overloaded"),
    BatonError: (500, "server_error", "server_error"),
}


def error_body(error: BatonError) -> dict[str, Any]:
    _, kind, code = _KINDS[type(error)]
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": code}}


def error_response(error: BatonError) -> Response:
    headers = {"retry-after": "1"} if isinstance(error, Unavailable) else None
    return Json(error_body(error), _KINDS[type(error)][0], headers)
