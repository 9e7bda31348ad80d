"""Admission control for requests that generate. One that is over a limit is refused before its body is read."""

from functools import partial

from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.contracts.errors import Unavailable
from serve_app.access.quotas import Quotas
from serve_app.errors import RateLimited
from serve_app.http.auth import owner_in
from serve_app.http.errors import error_response
from serve_app.http.paths import GENERATING_APIS, route_path

_SLOT = "baton.slot"


def release_slot(scope: Scope) -> None:
    """Frees the request's quota slot. This happens at its end, or earlier once its background run holds a slot."""
    while slot := scope.get(_SLOT):
        slot.pop()()


def admit(app: ASGIApp, quotas: Quotas) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or route_path(scope) not in GENERATING_APIS:
            await app(scope, receive, send)
            return
        try:
            await quotas.take(name := owner_in(scope))
        except (RateLimited, Unavailable) as refusal:
            await error_response(scope, refusal)(scope, receive, send)
            return
        scope[_SLOT] = [partial(quotas.release, name)]
        try:
            await app(scope, receive, send)
        finally:
            release_slot(scope)

    return guarded
