"""Handing reads and writes to the store's threads, and tracking whether the database is reachable."""

import asyncio
import errno
import logging
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection

from deployments.contracts.errors import SettingsError
from serve_app.settings.store import censored, shown, sqlite_file
from serve_app.store import reserve
from serve_app.store.errors import (
    StoreDown,
    StoreError,
    as_store_error,
    is_from_database,
    is_full,
    is_unwritable,
)
from serve_app.store.groups import ALONE, Job, cause_of
from serve_app.store.migrate import migrate
from serve_app.store.postgresql.refusals import is_final
from serve_app.store.runs import probe
from serve_app.store.workers import Workers

logger = logging.getLogger("ray.serve")

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

TIMEOUT_S = 8.0
"""How long the database may show no sign of life before it counts as down."""
MAX_DELAY_S = 0.5
"""While writes wait longer than this in the queue, new responses are held back."""
_OPENING_TIMEOUT_S = 60
_READERS = 4


def _may_pass(error: BaseException) -> bool:
    """Whether a disk is read-only or full. A missing permission is more likely a wrong path."""
    return is_unwritable(error) or is_full(error) or getattr(error, "errno", 0) in (errno.EROFS, errno.ENOSPC)


def _nothing(_: Connection) -> None:
    pass


class Database:
    """The store's connections, each with a thread. A write is made even if its caller is cancelled.

    Every failure of the database is raised as a `StoreError`.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self.facts: dict[str, str] = {}
        """The rows of the `facts` table, such as the sealing key. Empty until the database has been reached."""
        self._readers = Workers(url, _READERS, writes=False)
        self._writer = Workers(url, 1, writes=True)
        # SQLite has one writer at a time anyway.
        self._lone_writer = self._writer if sqlite_file(url) else Workers(url, 1, writes=True)
        self._opening: asyncio.Future[dict[str, str]] | None = None
        self._is_down = self._is_unwritable = False
        self._outage = self._last_refusal = ""

    async def open(self) -> None:
        """Connects and migrates.

        Raises `SettingsError` if that can never work, and `ConnectionError` if it may later.
        """
        try:
            await self._opened(_OPENING_TIMEOUT_S)
        except Exception as error:
            if not is_from_database(error) and not isinstance(error, ValueError):
                raise
            self._is_down, self._outage = True, self._reason(error)
            cause = cause_of(error)
            is_refused = is_final(getattr(cause, "sqlstate", None), str(cause))
            is_wrong = sqlite_file(self.url) or is_refused or isinstance(error, SettingsError | ValueError)
            if _may_pass(cause):
                is_wrong = False
                self._reconnect()
            message = f"The store {shown(self.url)} cannot be used: {self._reason(error)}."
            raise (SettingsError if is_wrong else ConnectionError)(message) from None

    async def close(self) -> None:
        writers = {self._writer, self._lone_writer}
        await asyncio.gather(*(writer.close(TIMEOUT_S) for writer in writers), self._readers.close(0))

    async def admit(self) -> None:
        """Call this before generating a reply that must be stored. It waits for a backlog of writes to clear.

        Raises `StoreDown` if the latest job met an outage. The run manager's sweep makes one every second.
        """
        if self._is_unwritable:
            await self.write(probe)
        if self._is_down:
            error = StoreDown()
            error.cause = self._outage
            raise error
        if self._writer.delay_s > MAX_DELAY_S:
            await self.write(_nothing)

    async def read(
        self,
        work: Callable[Concatenate[Connection, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Runs queries outside a transaction. Reads that must be consistent with each other need one statement."""
        result: Result = await self._bounded(self._readers, Job(work, args, kwargs, TIMEOUT_S))
        return result

    async def write(
        self,
        work: Callable[Concatenate[Connection, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Runs `work` in a transaction, which it may share with other writes, and returns once that is committed."""
        writer = self._lone_writer if work in ALONE else self._writer
        result: Result = await self._bounded(writer, Job(work, args, kwargs, TIMEOUT_S))
        return result

    async def _bounded(self, workers: Workers, job: Job) -> Any:
        try:
            if not self.facts:
                await self._opened(TIMEOUT_S)
            result = await self._submitted(workers, job)
        except Exception as error:
            if not is_from_database(error) and self.facts:
                raise
            raise self._failure(error) from None
        # A database that can only be read is still down.
        if self._is_down and (workers is not self._readers or not self._is_unwritable):
            logger.warning("The store %s is back.", shown(self.url))
            self._is_down = self._is_unwritable = False
        return result

    async def _submitted(self, workers: Workers, job: Job) -> Any:
        workers.submit(job)
        try:
            return await job.future
        except Exception as error:
            if not (is_full(cause_of(error)) and (file := sqlite_file(self.url)) and reserve.spend(file)):
                raise
        workers.submit(again := Job(job.work, job.args, job.kwargs, job.timeout_s))  # SQLite has committed nothing.
        return await again.future

    def _failure(self, error: Exception) -> StoreError:
        cause = cause_of(error)
        failure = as_store_error(cause) if self.facts else StoreDown()
        # A database may quote the values that it refuses on further lines.
        failure.cause = f"{type(cause).__name__}: {self._reason(error).splitlines()[0]}"
        if not isinstance(failure, StoreDown):
            if failure.cause != self._last_refusal:
                logger.error("The store %s refused a job: %s", shown(self.url), failure.cause)
            self._last_refusal = failure.cause
            return failure
        if not self._is_down:
            logger.error("The store %s failed: %s", shown(self.url), self._reason(error))
        self._is_down, self._outage = True, failure.cause
        if is_unwritable(cause):
            self._is_unwritable = True
            self._reconnect()
        return failure

    def _reconnect(self) -> None:
        for workers in (self._readers, self._writer, self._lone_writer):
            workers.reconnect()

    def _reason(self, error: Exception) -> str:
        if isinstance(error, ValueError):  # It may quote a part of the URL, which may be the password.
            return "its URL is malformed"
        return censored(str(cause_of(error)), self.url) or "it does not answer"

    async def _opened(self, timeout_s: float) -> None:
        def note(opening: asyncio.Future[dict[str, str]]) -> None:
            if opening.exception() is None:
                self.facts = opening.result()

        if self._opening is None or self._opening.done():
            self._writer.submit(job := Job(migrate, (), {}, _OPENING_TIMEOUT_S))
            self._opening = job.future
            job.future.add_done_callback(note)
        async with asyncio.timeout(timeout_s):
            await asyncio.shield(self._opening)
