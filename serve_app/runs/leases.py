"""The leases of the runs that this replica holds. One transaction per tick renews them all and saves the new events."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from deployments.contracts.errors import BatonError
from serve_app.runs.run import Run, Stopped
from serve_app.store import runs
from serve_app.store.database import Database
from serve_app.store.errors import StoreError
from serve_app.store.records import Checkpoint, Lease, Progress

TICK_S = 0.1
"""The interval at which a background run's new events are stored."""
QUIET_S = 0.4
"""The longest interval between renewals. A renewal is also how a cancellation on another replica is noticed."""
STALL_S = 1800
"""A background run fails after this long without a token, for example if its model never starts.

Once the model has accepted a prompt, its `max_hold_s` is added.
"""

GONE = "The response was deleted or cancelled, or its replica was taken for dead."


@dataclass
class LeasedRun:
    """A run with its lease, and the checkpoints that the store has not confirmed yet."""

    run: Run
    lease: Lease
    owner: str
    unsaved: list[Checkpoint] = field(default_factory=list)

    def progress(self) -> Progress:
        if self.run.is_background:
            self.unsaved += self.run.checkpoint()
        return Progress(self.lease, list(self.unsaved), has_begun=self.run.writer.status != "queued")


class LeaseKeeper:
    def __init__(self, database: Database, lease_s: float, on_saved: Callable[[], None]) -> None:
        self.leased: dict[str, LeasedRun] = {}
        """By response id."""
        self.ending: set[Lease] = set()
        """The leases of runs whose final record waits for the store. They must not lapse meanwhile."""
        self._database = database
        self._lease_s = lease_s
        self._on_saved = on_saved
        self._has_runs = asyncio.Event()

    def add(self, leased: LeasedRun) -> None:
        if earlier := self.leased.get(leased.run.id):
            earlier.run.stop(Stopped(GONE))
        self.leased[leased.run.id] = leased
        self._has_runs.set()

    def drop(self, leased: LeasedRun) -> None:
        if self.leased.get(leased.run.id) is leased:
            del self.leased[leased.run.id]

    def keep_until(self, lease: Lease, task: asyncio.Task[Any]) -> None:
        self.ending.add(lease)
        task.add_done_callback(lambda _: self.ending.discard(lease))
        self._has_runs.set()

    def holds(self, response_id: str) -> bool:
        return response_id in self.leased or self.is_ending(response_id)

    def is_ending(self, response_id: str) -> bool:
        return any(lease.response_id == response_id for lease in self.ending)

    async def keep(self) -> None:
        renewed_at = 0.0
        while True:
            if not self.leased and not self.ending:
                self._has_runs.clear()
                await self._has_runs.wait()
                renewed_at = time.monotonic()
            await asyncio.sleep(TICK_S)
            batch = [(leased, leased.progress()) for leased in self.leased.values()]
            has_checkpoints = any(progress.checkpoints for _, progress in batch)
            if (batch or self.ending) and (has_checkpoints or time.monotonic() - renewed_at >= QUIET_S):
                renewed_at = time.monotonic()
                with suppress(StoreError):  # Generation continues, and the next tick saves its events.
                    await self._advance(batch)
                    if has_checkpoints:
                        self._on_saved()

    async def _advance(self, batch: list[tuple[LeasedRun, Progress]]) -> None:
        held = [progress for _, progress in batch] + [Progress(lease) for lease in self.ending]
        tokens = await self._database.write(runs.advance, held, self._lease_s)
        for leased, progress in batch:
            del leased.unsaved[: len(progress.checkpoints)]
            stall_s = STALL_S + leased.run.max_hold_s
            if leased.lease.token not in tokens:
                self.drop(leased)
                leased.run.stop(Stopped(GONE))
            elif leased.run.is_background and time.monotonic() - leased.run.progressed_at > stall_s:
                leased.run.stop(BatonError(f"The model gave no token for {stall_s / 60:.0f} minutes."))
            elif progress.checkpoints:
                leased.run.mark_saved(progress.checkpoints[-1])
