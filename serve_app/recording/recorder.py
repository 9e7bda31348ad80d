"""Saves the recordings of requests that have ended, and keeps them within their bounds. No request waits for that."""

import asyncio
import contextvars
import logging
import random
import time
import zlib
from collections import Counter
from contextlib import suppress

import msgspec

from deployments.runtime.lanes import Lanes, is_over_share
from deployments.telemetry import metrics
from serve_app.discovery.catalogue import Catalogue
from serve_app.recording.document import recording_of
from serve_app.settings.sharing import RecorderSettings
from serve_app.store import recordings
from serve_app.store.database import Database
from serve_app.store.errors import StoreError
from serve_app.store.recordings import NewRecording
from serve_app.store.records import new_id
from serve_app.telemetry.capture import Capture
from serve_app.telemetry.request_log import Line

logger = logging.getLogger("ray.serve")

MAX_WAITING_BYTES = 256 * 2**20
TRIM_S = 1.0
_IDLE_TRIM_S = 600


def _size(capture: Capture) -> int:
    """Roughly what it holds in memory."""
    prompts = sum(len(each.prompt.sequences[0].packed_prompt) for each in capture.rounds)
    tokens = sum(len(ids) for each in capture.rounds for ids in each.token_ids.values())
    return 10_000 + len(capture.body or b"") + prompts + 200 * tokens


class Recorder:
    def __init__(self, database: Database | None, catalogue: Catalogue) -> None:
        self.settings = RecorderSettings()
        self._database = database
        self._catalogue = catalogue
        self._lanes = Lanes(1)
        self._waiting: Counter[str] = Counter()
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_grown = asyncio.Event()

    @property
    def since(self) -> float:
        """Older recordings are not shown, even if they have not been deleted yet."""
        return time.time() - self.settings.max_age_days * 86400

    def capture(self, key: str) -> Capture | None:
        if not (settings := self.settings).is_on:
            return None
        is_wanted = key in settings.keys or random.random() < settings.sample
        return Capture(is_wanted) if is_wanted or settings.problems else None

    def add(self, line: Line, api: str, capture: Capture) -> None:
        if not self._database or not (capture.is_wanted or (self.settings.problems and line.problem)):
            return
        if is_over_share(self._waiting[line.key], self._waiting.total(), MAX_WAITING_BYTES):
            metrics.DROPPED.labels("recording").inc()
            return
        self._waiting[line.key] += (size := _size(capture))
        task = asyncio.create_task(self._save(self._database, line, api, capture, size), context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)

    async def saved(self, timeout_s: float) -> None:
        """Waits for this replica's recordings so far."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout_s)

    async def keep_small(self) -> None:
        while self._database:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_grown.wait(), _IDLE_TRIM_S)
            self._has_grown.clear()
            with suppress(StoreError):
                while ids := await self._database.read(recordings.excess, self.since, self.settings.max_mib * 2**20):
                    await self._database.write(recordings.remove_all, ids)
            await asyncio.sleep(TRIM_S)

    async def _save(self, database: Database, line: Line, api: str, capture: Capture, size: int) -> None:
        try:
            new = await self._lanes.in_thread(line.key or "*", self._encoded, line, api, capture)
            await database.write(recordings.insert, new)
            self._has_grown.set()
        except Exception as error:
            metrics.DROPPED.labels("recording").inc()
            if not isinstance(error, StoreError):
                logger.exception("A request could not be recorded.")
        finally:
            self._waiting[line.key] -= size

    def _encoded(self, line: Line, api: str, capture: Capture) -> NewRecording:
        recording = recording_of(new_id("rec"), line, api, capture, self._catalogue)
        ids = {line.id, line.reply_id, line.trace_id, *line.other_ids, *(call.id for call in line.calls)} - {""}
        summary = {name: getattr(line, name) for name in ("at", "key", "model", "status", "problem", "reply_id")}
        summary |= {"id": recording.id, "request_id": line.id, "api": api}
        data = zlib.compress(msgspec.json.encode(recording), 1)
        return NewRecording(recording.id, line.key, line.at, ids, msgspec.json.encode(summary), data)
