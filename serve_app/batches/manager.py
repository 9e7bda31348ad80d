"""Claims the batches that no replica has, and removes what has expired."""

import asyncio
import contextvars
import logging
import time
from collections import Counter
from contextlib import suppress

from serve_app.batches import run
from serve_app.batches.run import AnswerLine, BatchRun
from serve_app.store import batches, uploads
from serve_app.store.database import Database
from serve_app.store.errors import StoreError

logger = logging.getLogger("ray.serve")

SWEEP_S = 2.0
PURGE_S = 600.0
MAX_RUNNING = 8
MAX_RUNNING_FOR_KEY = 2
"""In one replica. Further batches stay `validating`."""


class BatchManager:
    def __init__(self, database: Database, keep_s: float) -> None:
        self.concurrency = 1
        """How many lines are open at once, of all this replica's batches together."""
        self.keep_s = keep_s
        self._database = database
        self._runs: dict[BatchRun, asyncio.Task[None]] = {}
        self._sweeping: asyncio.Task[None] | None = None
        self._woken = asyncio.Event()
        self._purge_at = time.monotonic() + SWEEP_S

    def start(self, answer: AnswerLine) -> None:
        self._sweeping = asyncio.create_task(self._sweep(answer), context=contextvars.Context())

    def wake(self) -> None:
        self._woken.set()

    async def purge(self) -> None:
        for kind in (uploads, batches):
            while await self._database.write(kind.purge):
                pass

    async def close(self) -> None:
        running = dict(self._runs)
        for task in (tasks := [*running.values(), *filter(None, [self._sweeping])]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(each.release() for each in running))

    async def _sweep(self, answer: AnswerLine) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(SWEEP_S):
                    await self._woken.wait()
            self._woken.clear()
            with suppress(StoreError):
                await self._claim(answer)
                if time.monotonic() >= self._purge_at:
                    await self.purge()
                    self._purge_at = time.monotonic() + PURGE_S

    async def _claim(self, answer: AnswerLine) -> None:
        for batch_id, owner, is_cancelling in await self._database.read(batches.free):
            owners = Counter(each.claim.owner for each in self._runs)
            has_room = owners.total() < MAX_RUNNING and owners[owner] < MAX_RUNNING_FOR_KEY
            is_own = any(each.claim.id == batch_id for each in self._runs)  # Its lease has lapsed in an outage.
            if is_own or not (has_room or is_cancelling):
                continue
            if claim := await self._database.write(batches.claim, batch_id, run.LEASE_S):
                started = BatchRun(self._database, claim, answer, self._share, self.keep_s)
                self._runs[started] = asyncio.create_task(self._run(started))

    def _share(self) -> int:
        return max(self.concurrency // len(self._runs), 1)

    async def _run(self, started: BatchRun) -> None:
        try:
            await started.run()
        except (batches.Lost, StoreError):
            pass
        except Exception:
            logger.exception("The batch %s failed, and will be claimed again.", started.claim.id)
        finally:
            del self._runs[started]
            self._purge_at = 0
            self.wake()
