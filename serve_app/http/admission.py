"""Admission control. A request that is over a limit is refused before its body is read."""

from collections import Counter
from functools import partial

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.contracts.errors import Unavailable
from serve_app.access.control import Access
from serve_app.access.rates import Allowance
from serve_app.errors import RateLimited
from serve_app.http.auth import owner_in, tenant_in
from serve_app.http.errors import error_response
from serve_app.http.headers import header
from serve_app.http.inner import batch_line_in
from serve_app.http.paths import GENERATING_APIS, route_path
from serve_app.http.rate_headers import rate_headers
from serve_app.telemetry import request_log

MAX_OTHER_POSTS = 128
MAX_OTHER_REQUESTS = 512
"""How many requests that do not generate one of several keys may have at once: with a body, and without."""
MAX_UNSHARED_POSTS = 1024
"""On a server with one key or none. It keeps slow bodies from taking all of Serve's places."""

_SLOT = "baton.slot"


def release_slot(scope: Scope) -> None:
    """Frees the request's quota slot. This happens at its end, or earlier once its background run holds a slot."""
    while slot := scope.get(_SLOT):
        slot.pop()()


def _with_headers(send: Send, allowance: Allowance) -> Send:
    async def added(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], *rate_headers(allowance)]
        await send(message)

    return added


class Admission:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access
        self._others: Counter[tuple[str, bool]] = Counter()
        """The requests that do not generate, by key and by whether they are a POST."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (entry := request_log.current.get()) is None:
            await self._app(scope, receive, send)
            return
        name, is_post = owner_in(scope), scope["method"] == "POST"
        generates = is_post and route_path(scope) in GENERATING_APIS
        if is_post and (allowance := self._access.rates.allowance(name)):
            entry.allowance, send = allowance, _with_headers(send, allowance)
        try:
            try:
                await (self._take_slot(scope) if generates else self._take_other_slot(scope, is_post))
                if entry.allowance:
                    await entry.allowance.admit()
            except (RateLimited, Unavailable) as refusal:
                response = error_response(scope, refusal)
                if not generates and header(scope, b"content-length") != "0":
                    response.headers["connection"] = (
                        "close"  # Or a slow body would still hold a connection to this replica.
                    )
                await response(scope, receive, send)
                return
            if generates:
                entry.capture = entry.destination.capture(name)
            await self._app(scope, receive, send)
        finally:
            release_slot(scope)

    async def _take_slot(self, scope: Scope) -> None:
        if batch_line_in(scope):  # `batch_concurrency` bounds these, and they must leave their key's own places free.
            return
        await self._access.quotas.take(name := owner_in(scope), is_shared=tenant_in(scope) is not None)
        scope[_SLOT] = [partial(self._access.quotas.release, name)]

    async def _take_other_slot(self, scope: Scope, is_post: bool) -> None:
        pool, tenant = (owner_in(scope), is_post), tenant_in(scope)
        if not tenant and not is_post:
            return
        limit = MAX_UNSHARED_POSTS if not tenant else MAX_OTHER_POSTS if is_post else MAX_OTHER_REQUESTS
        if self._others[pool] >= limit:
            raise RateLimited(f"A key may have {limit} requests like this one at once.")
        self._others[pool] += 1
        scope[_SLOT] = [partial(self._others.subtract, [pool])]
