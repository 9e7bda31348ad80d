"""Tracking the running requests, to drop clients that have stopped reading and to drain the replica."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.contracts.errors import Unavailable
from serve_app.http.errors import error_response
from serve_app.http.sending import WriteTracker

BLOCKED_S = 60.0
"""A client is dropped if one write to it takes between this and twice as long."""


class ActiveRequests:
    def __init__(self) -> None:
        self._is_closed = False
        self._running: set[WriteTracker] = set()

    async def drain(self) -> None:
        """Refuse new requests from now on, and return once the others have ended."""
        self._is_closed = True
        while self._running:  # noqa: ASYNC110 (an event would cost every request something)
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
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                await app(scope, receive, send)
            elif self._is_closed:
                await error_response(scope, Unavailable("The server is shutting down."))(scope, receive, send)
            else:
                self._running.add(running := WriteTracker(scope, send))
                try:
                    await app(scope, receive, running.send)
                finally:
                    self._running.remove(running)

        return guarded
