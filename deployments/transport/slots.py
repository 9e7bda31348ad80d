"""Counting a replica's calls in Serve's place, since Serve does not see the calls on a channel."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from deployments.contracts.errors import Unavailable

MAX_ONGOING_REQUESTS = 4096
"""Baton's value for Serve's setting. A stream holds its place until it ends, and it is the engine that queues."""


class Limits(NamedTuple):
    """Serve's settings of the same names."""

    max_ongoing_requests: int = MAX_ONGOING_REQUESTS
    max_queued_requests: int = -1


class Slots:
    """A call runs inside `async with slots`. It is a semaphore whose limit an operator can change while it is held."""

    def __init__(self, limits: Callable[[], Limits]) -> None:
        self.count = 0
        """The calls that run or wait."""
        self._limits = limits
        self._waiting: dict[asyncio.Future[None], None] = {}
        """In order of arrival."""
        self._changed_at = self._sampled_at = monotonic()
        self._call_seconds = 0.0

    def take_mean(self) -> float:
        """The mean of `count` since this was last asked. A sample of the moment would miss short calls."""
        self._add(0)
        mean = self._call_seconds / (self._changed_at - self._sampled_at or 1)
        self._sampled_at, self._call_seconds = self._changed_at, 0
        return mean

    async def __aenter__(self) -> None:
        max_ongoing, max_queued = self._limits()
        must_wait = self.count >= max_ongoing or bool(self._waiting)
        if must_wait and 0 <= max_queued <= len(self._waiting):
            raise Unavailable("The next stage is overloaded.")
        self._add(1)
        if must_wait:
            turn = asyncio.get_running_loop().create_future()
            self._waiting[turn] = None
            self._admit()
            try:
                await turn
            except asyncio.CancelledError:
                self._waiting.pop(turn, None)
                await self.__aexit__()
                raise

    async def __aexit__(self, *_: object) -> None:
        self._add(-1)
        self._admit()

    def _admit(self) -> None:
        while self._waiting and self.count - len(self._waiting) < self._limits().max_ongoing_requests:
            del self._waiting[turn := next(iter(self._waiting))]
            if not turn.cancelled():
                turn.set_result(None)

    def _add(self, change: int) -> None:
        now = monotonic()
        self._call_seconds += self.count * (now - self._changed_at)
        self._changed_at = now
        self.count += change
