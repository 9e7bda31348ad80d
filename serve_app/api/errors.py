"""Answering with an error, in the shape of the API that was called."""

from collections.abc import Mapping

from starlette.responses import Response
from starlette.types import Scope

from deployments.contracts.errors import BatonError, ModelNotFound
from serve_app.api.openai.errors import error_body, error_status
from serve_app.api.responding import Json

_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


def route_path(scope: Scope) -> str:
    """Without the application's `route_prefix`."""
    path: str = scope["path"].removeprefix(scope.get("root_path", ""))
    return path


def error_response(
    scope: Scope, error: BatonError, status: int | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    if isinstance(error, ModelNotFound) and route_path(scope).startswith("/v1/responses"):
        status = 400  # There a 404 means that a stored response is missing.
    status = status or error_status(error)
    return Json(error_body(error), status, headers or _HEADERS.get(status))
