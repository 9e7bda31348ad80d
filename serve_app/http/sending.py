"""A request's writes to its client: whether one is blocked, and a short way for a stream's tokens."""

import asyncio
from collections.abc import Awaitable, Coroutine
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_SERVERS_SEND = "baton.send"
_WRITES = "baton.writes"


def keep_servers_send(app: ASGIApp) -> ASGIApp:
    """Goes around all other middleware."""

    async def kept(scope: Scope, receive: Receive, send: Send) -> None:
        scope[_SERVERS_SEND] = send
        await app(scope, receive, send)

    return kept


class Writes:
    def __init__(self, scope: Scope, send: Send) -> None:
        scope[_WRITES] = self
        self.task = asyncio.current_task()
        self.checks_in_write: int | None = None
        self._send = send
        self._servers_send: Send = scope[_SERVERS_SEND]

    async def send(self, message: Message) -> None:
        self.checks_in_write = 0  # A timeout for each write would cost every token something.
        await self._send(message)
        self.checks_in_write = None

    async def send_body(self, message: Message) -> None:
        self.checks_in_write = 0
        await self._servers_send(message)
        self.checks_in_write = None


def body_sender(scope: Scope) -> Send:
    """For a stream's pieces after its headers. It passes by the middleware, which cares only for those."""
    writes: Writes = scope[_WRITES]
    return writes.send_body


def on_its_own(loop: Coroutine[Any, Any, None]) -> Awaitable[None]:
    """For a loop that wakes for every token. Each waking would otherwise pass through all the middleware's frames."""
    return asyncio.create_task(loop)
