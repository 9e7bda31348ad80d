"""What a server remembers of each response."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from mcp.server.mcpserver.exceptions import ToolError


class Closable(Protocol):
    @property
    def is_empty(self) -> bool: ...

    def close(self) -> None: ...


State = TypeVar("State", bound=Closable)


@dataclass
class _Kept(Generic[State]):
    state: State
    users: int = 0
    expiry: asyncio.TimerHandle | None = None


class States(Generic[State]):
    def __init__(self, make: Callable[[], State], most: int, idle_s: float) -> None:
        """`idle_s` ends the state of a response whose replica never said that it was over."""
        self._make = make
        self._most = most
        self._idle_s = idle_s
        self._kept: dict[object, _Kept[State]] = {}

    def __len__(self) -> int:
        return len(self._kept)

    @asynccontextmanager
    async def use(self, response: str | None) -> AsyncIterator[State]:
        """A caller that names no response gets a state for this call alone."""
        key = response or object()
        if key not in self._kept:
            if len(self._kept) >= self._most:
                raise ToolError(f"The tool is busy with {self._most} other responses. Try again later.")
            self._kept[key] = _Kept(self._make())
        kept = self._kept[key]
        kept.users += 1
        if kept.expiry:
            kept.expiry.cancel()
        try:
            yield kept.state
        finally:
            kept.users -= 1
            # A response that is cancelled in its first call has not learnt how to say that it is over.
            if not response or self._kept.get(key) is not kept or (kept.state.is_empty and not kept.users):
                self._close(key, kept)
            elif not kept.users:
                kept.expiry = asyncio.get_running_loop().call_later(self._idle_s, self._close, key, kept)

    def end(self, response: str | None) -> None:
        if kept := self._kept.get(response):
            self._close(response, kept)

    def _close(self, key: object, kept: _Kept[State]) -> None:
        if self._kept.get(key) is kept:
            del self._kept[key]
        if kept.expiry:
            kept.expiry.cancel()
        kept.state.close()
