"""Letting a request that generates in, or refusing it before its body is read."""

from starlette.types import ASGIApp, Receive, Scope, Send

from serve_app.api.auth import owner_in
from serve_app.api.errors import error_response, route_path
from serve_app.errors import RateLimited
from serve_app.quotas import Quotas

_GENERATING = {"/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"}


def admit(app: ASGIApp, quotas: Quotas) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or route_path(scope) not in _GENERATING:
            await app(scope, receive, send)
            return
        try:
            await quotas.take(name := owner_in(scope))
        except RateLimited as refusal:
            await error_response(scope, refusal)(scope, receive, send)
            return
        try:
            await app(scope, receive, send)
        finally:
            quotas.release(name)

    return guarded
