"""Errors in Anthropic's shape."""

from typing import Any

from deployments.contracts.errors import BatonError

OVERLOADED = 529
"""Stands in for 503."""

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: BatonError, status: int) -> dict[str, Any]:
    return {"type": "error", "error": {"type": _TYPES.get(status, "invalid_request_error"), "message": error.message}}
