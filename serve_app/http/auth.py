"""Checking the API key, and telling the routes whose request it is."""

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from serve_app.access.keys import ANYONE, Keys
from serve_app.errors import Unauthorized
from serve_app.http.errors import error_response
from serve_app.http.headers import header
from serve_app.http.paths import route_path
from serve_app.telemetry import request_log

_OWNER = "baton.owner"
_TENANT = "baton.tenant"


def owner(http: Request) -> str:
    return owner_in(http.scope)


def owner_in(scope: Scope) -> str:
    name: str = scope.get(_OWNER, ANYONE)
    return name


def tenant_in(scope: Scope) -> str | None:
    """The key's name, if the server has other keys."""
    return scope.get(_TENANT)


def _secrets(scope: Scope) -> list[str]:
    """Returns the keys from both headers. Claude Code can send both, with a placeholder in one of them."""
    scheme, _, token = (header(scope, b"authorization") or "").partition(" ")
    given = [token if scheme.lower() == "bearer" else "", header(scope, b"x-api-key") or ""]
    return [secret.strip() for secret in given if secret.strip()]


def require_key(app: ASGIApp, keys: Keys) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and route_path(scope) not in ("/health", "/", ""):
            secrets = _secrets(scope)
            if not (names := list(filter(None, map(keys.name, secrets)))):
                missing = "An API key is required. Send it as `Authorization: Bearer KEY` or as `x-api-key`."
                refusal = Unauthorized("The API key is not valid." if secrets else missing)
                await error_response(scope, refusal)(scope, receive, send)
                return
            scope[_OWNER], scope[_TENANT] = names[0], names[0] if keys.are_several else None
            request_log.note_key(names[0])
        await app(scope, receive, send)

    return guarded if keys else app
