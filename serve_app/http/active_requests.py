"""Tracking the running requests, to drop clients that have stopped reading and to drain the replica."""

import asyncio
from collections import Counter

from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.contracts.errors import Unavailable
from deployments.runtime.lanes import is_over_share
from serve_app.errors import RateLimited
from serve_app.http.auth import tenant_in
from serve_app.http.errors import error_response
from serve_app.http.sending import WriteTracker

BLOCKED_S = 60.0
"""A client is dropped if one write to it takes between this and twice as long."""
_CLOSING = "baton.closing"


def closing_event(scope: Scope) -> asyncio.Event:
    """For a WebSocket: it is set when the connection must end after its running turns."""
    event: asyncio.Event = scope[_CLOSING]
    return event


class ActiveRequests:
    def __init__(self) -> None:
        self._is_closed = False
        self._running: set[WriteTracker] = set()
        self.max_sockets = 1
        self._sockets: Counter[str | None] = Counter()
        self._sockets_closing = asyncio.Event()

    def close_sockets(self) -> None:
        self._sockets_closing.set()

    async def drain(self) -> None:
        """Refuse new requests from now on, and return once the others have ended."""
        self._is_closed = True
        self.close_sockets()
        while self._running or self._sockets.total():  # noqa: ASYNC110 (an event would cost every request something)
            await asyncio.sleep(0.1)

    async def drop_blocked(self) -> None:
        while True:
            await asyncio.sleep(BLOCKED_S)
            for running in self._running:
                if running.checks_in_write and running.task:
                    running.task.cancel()
                elif running.checks_in_write == 0:
                    running.checks_in_write = 1

    def middleware(self, app: ASGIApp) -> ASGIApp:
        async def socket(scope: Scope, receive: Receive, send: Send) -> None:
            total, tenant = self._sockets.total(), tenant_in(scope)
            if tenant and is_over_share(self._sockets[tenant], total, self.max_sockets):
                await error_response(scope, RateLimited("This key has its share of the WebSockets."))(
                    scope, receive, send
                )
                return
            if self._sockets_closing.is_set() or total >= self.max_sockets:
                full = f"The server is overloaded: it has {self.max_sockets} WebSockets."
                refusal = Unavailable("The server is shutting down." if self._sockets_closing.is_set() else full)
                await error_response(scope, refusal)(scope, receive, send)
                return
            scope[_CLOSING] = self._sockets_closing
            self._sockets[tenant] += 1
            try:
                await app(scope, receive, send)
            finally:
                self._sockets[tenant] -= 1

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                await (app(scope, receive, send) if scope["type"] == "lifespan" else socket(scope, receive, send))
            elif self._is_closed:
                await error_response(scope, Unavailable("The server is shutting down."))(scope, receive, send)
            else:
                self._running.add(running := WriteTracker(scope, send))
                try:
                    await app(scope, receive, running.send)
                finally:
                    self._running.remove(running)

        return guarded
