"""The state that a bundled server keeps for each response, such as its open pages or its interpreter."""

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
class _TrackedState(Generic[State]):
    state: State
    users: int = 0
    expiry: asyncio.TimerHandle | None = None


class States(Generic[State]):
    def __init__(self, make: Callable[[], State], max_states: int, idle_s: float) -> None:
        """A state expires after `idle_s` without a call, in case Baton never reports the end of its response."""
        self._make = make
        self._max_states = max_states
        self._idle_s = idle_s
        self._entries: dict[object, _TrackedState[State]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    @asynccontextmanager
    async def use(self, response: str | None) -> AsyncIterator[State]:
        """Yield the response's state, creating it if needed. A call without a response gets one of its own."""
        key = response or object()
        if key not in self._entries:
            if len(self._entries) >= self._max_states:
                raise ToolError(f"The tool is busy with {self._max_states} other responses. Try again later.")
            self._entries[key] = _TrackedState(self._make())
        entry = self._entries[key]
        entry.users += 1
        if entry.expiry:
            entry.expiry.cancel()
        try:
            yield entry.state
        finally:
            entry.users -= 1
            # An empty state is closed at once. If a response is cancelled during its first call, Baton has had no
            # result that names the tool for ending it, and so will never call that tool.
            if not response or self._entries.get(key) is not entry or (entry.state.is_empty and not entry.users):
                self._close(key, entry)
            elif not entry.users:
                entry.expiry = asyncio.get_running_loop().call_later(self._idle_s, self._close, key, entry)

    def end(self, response: str | None) -> None:
        if entry := self._entries.get(response):
            self._close(response, entry)

    def _close(self, key: object, entry: _TrackedState[State]) -> None:
        if self._entries.get(key) is entry:
            del self._entries[key]
        if entry.expiry:
            entry.expiry.cancel()
        entry.state.close()
