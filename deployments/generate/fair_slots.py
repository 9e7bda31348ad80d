"""Shares an engine's batch among API keys by their weights. A server with one key or none does not use it.

An engine serves its own queue in order, so one key's backlog would keep all others waiting there. Here the sequences
wait outside instead. Nothing is taken from a sequence that runs, so a part of the batch is kept for keys with little.
"""

import asyncio
import heapq
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import count

from deployments.contracts.prompt import Affinity

MAX_STARTING = 32
"""How many of a key's sequences may be in the engine without a token yet. Others' prompts queue behind these."""
_RESERVED_SHARE = 8


@dataclass
class _Key:
    weight: float = 1
    limit: float = math.inf
    running: int = 0
    starting: int = 0
    waiting: "list[tuple[int, int, asyncio.Future[None]]]" = field(default_factory=list)
    """A heap, by priority and arrival."""


class FairSlots:
    def __init__(self, capacity: int | None, is_one_step: bool = False) -> None:
        self._max_starting = math.inf if is_one_step else MAX_STARTING
        self._capacity = capacity or math.inf
        self._reserved = max(capacity // _RESERVED_SHARE, 1) if capacity else 0
        self._assured = max(self._reserved // 2, 1)
        self._keys: dict[str | None, _Key] = {}
        self._running = 0
        self._arrivals = count()
        self.waiting = 0

    def has_room(self, affinity: Affinity) -> bool:
        key = self._keys.get(affinity.owner) or _Key()
        return not key.waiting and self._may_start(key)

    @asynccontextmanager
    async def place(self, affinity: Affinity, priority: int) -> AsyncIterator[Callable[[], None]]:
        """Waits for a slot. Call what it yields once the sequence has a token."""
        key, is_starting = self._keys.setdefault(affinity.owner, _Key()), True
        key.weight, key.limit = affinity.weight or 1, affinity.max_sequences or math.inf
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(key.waiting, (priority, next(self._arrivals), turn))

        def started() -> None:
            nonlocal is_starting
            if is_starting:
                is_starting = False
                key.starting -= 1
                self._admit()

        self.waiting += 1
        try:
            try:
                self._admit()
                await turn
            finally:
                self.waiting -= 1
            yield started
        finally:
            if turn.done() and not turn.cancelled():
                key.starting -= is_starting
                key.running -= 1
                self._running -= 1
            self._admit()

    def _may_start(self, key: _Key) -> bool:
        kept_free = self._reserved if key.running >= self._assured else 0
        return (
            self._running + kept_free < self._capacity and key.starting < self._max_starting and key.running < key.limit
        )

    def _order(self, key: _Key) -> tuple[bool, int, float, int]:
        priority, arrival, _ = key.waiting[0]
        return key.running >= self._assured, priority, key.running / key.weight, arrival

    def _admit(self) -> None:
        for name, key in list(self._keys.items()):
            while key.waiting and key.waiting[0][2].cancelled():
                heapq.heappop(key.waiting)
            if not key.waiting and not key.running:
                del self._keys[name]
        while ready := [key for key in self._keys.values() if key.waiting and self._may_start(key)]:
            key = min(ready, key=self._order)
            if not (turn := heapq.heappop(key.waiting)[2]).cancelled():
                turn.set_result(None)
                key.starting += 1
                key.running += 1
                self._running += 1
