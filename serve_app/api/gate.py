"""Closing the door on new requests while the running ones finish."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.contracts.errors import Unavailable
from serve_app.api.errors import error_response


class Gate:
    def __init__(self) -> None:
        self._is_closed = False
        self._running = 0

    async def drain(self) -> None:
        """Refuse new requests from now on, and return once the others have ended."""
        self._is_closed = True
        while self._running:  # noqa: ASYNC110 (an event would cost every request something)
            await asyncio.sleep(0.1)

    def middleware(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                await app(scope, receive, send)
            elif self._is_closed:
                await error_response(scope, Unavailable("The server is shutting down."))(scope, receive, send)
            else:
                self._running += 1
                try:
                    await app(scope, receive, send)
                finally:
                    self._running -= 1

        return guarded
