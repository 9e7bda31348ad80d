"""Errors in Anthropic's shape."""

from typing import Any

from deployments.contracts.errors import BatonError

OVERLOADED = 529
"""Anthropic's API uses this status instead of 503."""

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: BatonError, status: int) -> dict[str, Any]:
    fields: dict[str, Any] = {"type": _TYPES.get(status, "invalid_request_error"), "message": error.message}
    if error.param == "thread":
        # The SDK's tool runner asks for a thread by default. On this code it goes on without one.
        fields["details"] = {"error_code": "thread_unsupported_request", "unsupported": ["thread"]}
    return {"type": "error", "error": fields}
