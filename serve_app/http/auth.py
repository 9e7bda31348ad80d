"""Checking the API key, and telling the routes whose request it is."""

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.contracts.errors import BatonError
from serve_app.access.keys import ANYONE, Keys
from serve_app.access.policies import granted
from serve_app.errors import Unauthorized
from serve_app.hooks.steps import Hooks
from serve_app.http.errors import error_response
from serve_app.http.headers import header
from serve_app.http.inner import batch_line_in
from serve_app.http.paths import route_path
from serve_app.settings.sharing import KeyPolicy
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


async def _identified(scope: Scope, keys: Keys, hooks: Hooks) -> tuple[str, KeyPolicy | None]:
    if line := batch_line_in(scope):
        return line.owner, line.limits
    secrets = _secrets(scope)
    if name := next(filter(None, map(keys.name, secrets)), None):
        return name, None
    if hooks.authenticator:
        headers = reversed(list(scope["headers"]))
        return await hooks.identity({name.decode("latin-1"): value.decode("latin-1") for name, value in headers})
    missing = "An API key is required. Send it as `Authorization: Bearer KEY` or as `x-api-key`."
    raise Unauthorized("The API key is not valid." if secrets else missing)


def require_key(app: ASGIApp, keys: Keys, hooks: Hooks) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or route_path(scope) in ("/health", "/ping", "/", ""):
            await app(scope, receive, send)
            return
        try:
            name, limits = await _identified(scope, keys, hooks)
        except BatonError as refusal:
            await error_response(scope, refusal)(scope, receive, send)
            return
        scope[_OWNER], scope[_TENANT] = name, name if keys.are_several else None
        request_log.note_key(name)
        token = granted.set(limits)
        try:
            await app(scope, receive, send)
        finally:
            granted.reset(token)

    return guarded if keys else app
