"""Errors in OpenAI's shape."""

from typing import Any

from deployments.contracts.errors import (
    BatonError,
    ContextOverflow,
    InvalidRequest,
    ModelNotFound,
    RequestTooLarge,
    Unavailable,
)
from serve_app.errors import Forbidden, NotFound, PreviousResponseNotFound, RateLimited, TooSlow, Unauthorized

_KINDS: dict[type, tuple[int, str, str | None]] = {
    InvalidRequest: (400, "invalid_request_error", None),
    ContextOverflow: (400, "invalid_request_error", "context_length_exceeded"),
    PreviousResponseNotFound: (400, "invalid_request_error", "previous_response_not_found"),
    Unauthorized: (401, "invalid_request_error", "invalid_api_key"),
    Forbidden: (403, "invalid_request_error", "origin_not_allowed"),
    NotFound: (404, "invalid_request_error", None),
    ModelNotFound: (404, "invalid_request_error", "model_not_found"),
    TooSlow: (408, "invalid_request_error", None),
    RequestTooLarge: (413, "invalid_request_error", "request_too_large"),
    RateLimited: (429, "rate_limit_error", "rate_limit_exceeded"),
    Unavailable: (503, "server_error", "server_is_overloaded"),
    BatonError: (500, "server_error", "server_error"),
}


def _kind(error: BatonError) -> tuple[int, str, str | None]:
    return next(_KINDS[cls] for cls in type(error).__mro__ if cls in _KINDS)


def error_status(error: BatonError) -> int:
    return _kind(error)[0]


def error_body(error: BatonError) -> dict[str, Any]:
    _, kind, code = _kind(error)
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": code}}
