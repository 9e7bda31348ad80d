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
from serve_app.errors import (
    Forbidden,
    NotPermitted,
    PreviousResponseNotFound,
    RateLimited,
    Refused,
    SocketEnding,
    Unauthorized,
)

_KINDS: dict[type, tuple[str, str | None]] = {
    InvalidRequest: ("invalid_request_error", None),
    ContextOverflow: ("invalid_request_error", "context_length_exceeded"),
    PreviousResponseNotFound: ("invalid_request_error", "previous_response_not_found"),
    SocketEnding: ("invalid_request_error", "websocket_connection_limit_reached"),
    Unauthorized: ("invalid_request_error", "invalid_api_key"),
    Forbidden: ("invalid_request_error", "origin_not_allowed"),
    NotPermitted: ("invalid_request_error", "permission_denied"),
    Refused: ("invalid_request_error", "refused"),
    ModelNotFound: ("invalid_request_error", "model_not_found"),
    RequestTooLarge: ("invalid_request_error", "request_too_large"),
    RateLimited: ("rate_limit_error", "rate_limit_exceeded"),
    Unavailable: ("server_error", "server_is_overloaded"),
    BatonError: ("server_error", "server_error"),
}


def error_body(error: BatonError) -> dict[str, Any]:
    kind, code = next(_KINDS[cls] for cls in type(error).__mro__ if cls in _KINDS)
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": code}}
