"""Limits how much of one kind of work each API key has going on, so that its backlog waits behind itself alone."""

import asyncio
import contextvars
from collections import Counter
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

Result = TypeVar("Result")

_threads = ThreadPoolExecutor(64, "lane")
"""The default has so few that three keys could take them all."""


class Lanes:
    def __init__(self, width: int) -> None:
        self._width = width
        self._semaphores: dict[str, asyncio.Semaphore] = {}
        self._users: Counter[str] = Counter()

    def of(self, key: str | None) -> AbstractAsyncContextManager[None]:
        """Without a key, as on a server that nobody shares, there is no limit."""
        return self._lane(key) if key else nullcontext()

    async def in_thread(
        self, key: str | None, work: Callable[..., Result], *arguments: Any, threads: Executor | None = None
    ) -> Result:
        """A thread cannot be cancelled. So its place stays taken until it ends, even if the caller has left."""
        call = partial(contextvars.copy_context().run, work, *arguments)
        async with self.of(key):
            running = asyncio.get_running_loop().run_in_executor(threads or (_threads if key else None), call)
            try:
                return await (asyncio.shield(running) if key else running)
            except asyncio.CancelledError:
                await asyncio.gather(running, return_exceptions=True)
                raise

    @asynccontextmanager
    async def _lane(self, key: str) -> AsyncIterator[None]:
        self._users[key] += 1
        try:
            async with self._semaphores.setdefault(key, asyncio.Semaphore(self._width)):
                yield
        finally:
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key], self._semaphores[key]


def is_over_share(own: float, total: float, capacity: float) -> bool:
    """Whether a key has three quarters of what the others leave. So however many keys crowd in, the next finds room."""
    return own > 0 and own >= 3 * (capacity - total)


def is_full_for(key: str | None, counts: "Counter[str | None]", capacity: int) -> bool:
    """For a queue that may go beyond its capacity: once it is full, it takes only keys that have little of it."""
    others = sum(count > 0 for name, count in counts.items() if name != key)
    return counts.total() >= capacity and (not key or counts[key] >= max(capacity // (2 * others + 2), 1))
