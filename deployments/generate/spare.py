"""Lets the lines of batches into an engine, as far as interactive requests leave room.

A low priority is not enough. It orders the engine's queue, but a prompt that is being prefilled keeps the whole of each
step, and every sequence that runs makes the steps longer for all.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from time import monotonic

from deployments.contracts.errors import AlreadyDead

QUIET_S = 10.0
"""The engine counts as in use for this long after an interactive request, since an agent's next turn will follow."""
_TOKENS_PER_QUIET_S = 1000
"""And longer after a long prompt, which a batch at full speed would evict while its agent runs a tool."""
PREFILL_SHARE = 0.05
"""While it is in use: the share of the time in which a line is prefilled."""
_RUNNING_SHARE = 1 / 32
_IDLE_RUNNING_SHARE = 7 / 8
_IDLE_STARTING = 16
_UNLIMITED = 256
_CHECK_S = 0.02


class SpareCapacity:
    def __init__(self, max_sequences: int | None, is_engine_wanted: Callable[[], bool], is_one_step: bool) -> None:
        """`is_engine_wanted` says whether interactive requests wait. A model that pools `is_one_step`."""
        self._capacity = max_sequences or _UNLIMITED
        self._is_engine_wanted = is_engine_wanted
        self._idle_starting = self._capacity if is_one_step else _IDLE_STARTING
        self._interactive = self._running = self._starting = 0
        self._quiet_at = self._rested_at = 0.0
        self._queues: dict[str | None, deque[asyncio.Future[None]]] = {}
        """The keys take turns."""
        self._timer: asyncio.TimerHandle | None = None
        self._is_closed = False

    def begin_interactive(self) -> None:
        self._interactive += 1

    def end_interactive(self, prompt_tokens: int) -> None:
        self._interactive -= 1
        self._quiet_at = max(self._quiet_at, monotonic() + QUIET_S + prompt_tokens / _TOKENS_PER_QUIET_S)

    def close(self) -> None:
        """Sends those that wait to other replicas."""
        self._is_closed = True
        self._admit()

    @asynccontextmanager
    async def place(self, key: str | None) -> AsyncIterator[Callable[[], None]]:
        """Waits for room for one sequence. Call what it yields once that has a token."""
        turn, began = asyncio.get_running_loop().create_future(), None
        self._queues.setdefault(key, deque()).append(turn)

        def started() -> None:
            nonlocal began
            if began is not None:
                now, self._starting = monotonic(), self._starting - 1
                self._rested_at, began = min(began + (now - began) / PREFILL_SHARE, now + 6 * QUIET_S), None
                self._admit()

        try:
            try:
                self._admit()
                await turn
            finally:
                is_admitted = turn.done() and not turn.cancelled() and not turn.exception()
                began = monotonic() if is_admitted else None
            yield started
        finally:
            self._running -= is_admitted
            started()
            self._admit()

    def _has_room(self) -> bool:
        if not self._interactive and monotonic() >= self._quiet_at:
            return self._starting < self._idle_starting and self._running < self._capacity * _IDLE_RUNNING_SHARE
        is_rested = not self._starting and monotonic() >= self._rested_at
        return is_rested and self._running < self._capacity * _RUNNING_SHARE and not self._is_engine_wanted()

    def _admit(self) -> None:
        while self._queues and (self._is_closed or self._has_room()):
            queue = self._queues.pop(key := next(iter(self._queues)))
            turn = queue.popleft()
            if queue:
                self._queues[key] = queue
            if turn.cancelled():
                continue
            if self._is_closed:
                turn.set_exception(AlreadyDead("The replica is being stopped."))
            else:
                turn.set_result(None)
                self._running, self._starting = self._running + 1, self._starting + 1
        if self._queues and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_CHECK_S, self._check)

    def _check(self) -> None:
        self._timer = None
        self._admit()
