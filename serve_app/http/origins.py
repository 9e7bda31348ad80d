"""Checking a request's origin, and refusing to serve other hosts without a key.

Bodies of any content type are read as JSON, so a browser would send another site's requests without a CORS preflight.
"""

from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.contracts.errors import SettingsError
from serve_app.access.keys import API_KEYS, API_KEYS_FILE, Keys
from serve_app.errors import Forbidden
from serve_app.http import rate_headers
from serve_app.http.errors import error_response
from serve_app.http.headers import header
from serve_app.settings.application import Settings


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost" or host.endswith(".localhost")


def refuse_exposure(host: str | None, keys: Keys, settings: Settings) -> None:
    if host and not is_loopback(host) and not (keys or settings.hooks.authenticate or settings.allow_keyless):
        raise SettingsError(
            f"The server would listen on {host} without an API key. "
            f"Set {API_KEYS} or {API_KEYS_FILE}, or else `allow_keyless` (--allow-keyless)."
        )


def _is_own(origin: str, scope: Scope, is_private: bool) -> bool:
    try:
        parts = urlsplit(origin)
    except ValueError:
        return False
    # A proxy may rewrite `Host`, but no page can set `Sec-Fetch-Site`.
    is_same = parts.netloc == header(scope, b"host") or header(scope, b"sec-fetch-site") == "same-origin"
    return is_same and (not is_private or is_loopback(parts.hostname or ""))


def check_origin(app: ASGIApp, allowed: list[str], is_private: bool) -> ASGIApp:
    """Refuses requests from other sites' pages.

    `is_private` is for a server that only loopback protects. Any site can point its own DNS name at loopback, so there
    the origin must also be a loopback name.
    """
    if allowed:
        exposed = ["retry-after", "request-id", "x-request-id", *rate_headers.NAMES]
        app = CORSMiddleware(app, allowed, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        origin = header(scope, b"origin") if scope["type"] != "lifespan" else None
        if origin is None or origin in allowed or "*" in allowed or _is_own(origin, scope, is_private):
            await app(scope, receive, send)
        else:
            refusal = Forbidden(f"The origin {origin[:100]!r} is not in this server's `cors_origins`.")
            await error_response(scope, refusal)(scope, receive, send)

    return guarded
