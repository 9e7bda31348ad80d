"""Tracking a request's writes, so that a client that has stopped reading can be dropped."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_SERVER_SEND = "baton.send"
_TRACKER = "baton.writes"


def keep_server_send(app: ASGIApp) -> ASGIApp:
    """Saves the server's own `send` in the scope. It must wrap all other middleware."""

    async def kept(scope: Scope, receive: Receive, send: Send) -> None:
        scope[_SERVER_SEND] = send
        await app(scope, receive, send)

    return kept


class WriteTracker:
    """Records whether a request is inside a write. A timeout around each write would add to the cost of every token."""

    def __init__(self, scope: Scope, send: Send) -> None:
        scope[_TRACKER] = self
        self.task = asyncio.current_task()
        self.checks_in_write: int | None = None
        """How many periodic checks have seen the current write. None between writes."""
        self.server_send: Send = scope[_SERVER_SEND]
        """Bypasses all middleware. Its caller sets `checks_in_write` as `send` does."""
        self._send = send

    async def send(self, message: Message) -> None:
        self.checks_in_write = 0
        await self._send(message)
        self.checks_in_write = None


def write_tracker(scope: Scope) -> WriteTracker:
    tracker: WriteTracker = scope[_TRACKER]
    return tracker
