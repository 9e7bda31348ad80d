"""Answering with an error, in the shape of the API that was called."""

from collections.abc import Mapping

from starlette.responses import Response
from starlette.types import Scope

from deployments.contracts.errors import BatonError, ModelNotFound, Poisonous
from serve_app.errors import RateLimited, Starting, TooSlow
from serve_app.http import anthropic_errors as anthropic
from serve_app.http import openai_errors as openai
from serve_app.http.headers import header
from serve_app.http.paths import route_path
from serve_app.http.replies import Json
from serve_app.http.statuses import error_status
from serve_app.telemetry import request_log

_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}
_OWN_HEADERS: dict[type, dict[str, str]] = {
    Starting: {"retry-after": "10"},
    Poisonous: {"x-should-retry": "false"},
    TooSlow: {"connection": "close"},
}


def error_response(
    scope: Scope, error: BatonError, status: int | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    path = route_path(scope)
    if isinstance(error, ModelNotFound) and path.startswith("/v1/responses"):
        status = 400  # On these routes a 404 means that a stored response is missing.
    status = status or error_status(error)
    headers = headers or _OWN_HEADERS.get(type(error)) or _HEADERS.get(status)
    if isinstance(error, RateLimited):
        headers = {"retry-after": str(error.retry_after_s)}
    request_log.note_error(error)
    if path.startswith("/v1/messages") or (
        path.startswith("/v1/models") and header(scope, b"anthropic-version") is not None
    ):
        body = anthropic.error_body(error, status) | {"request_id": request_log.request_id()}
        return Json(body, anthropic.OVERLOADED if status == 503 else status, headers)
    return Json(openai.error_body(error), status, headers)
