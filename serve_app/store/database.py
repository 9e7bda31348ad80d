"""Running transactions with a timeout and retries, and tracking whether the database is reachable."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError, IntegrityError, SQLAlchemyError

from deployments.contracts.errors import SettingsError, Unavailable
from serve_app.settings.store import censored, shown, sqlite_file
from serve_app.store.dialects import begin, create_file, make_engine
from serve_app.store.migrate import migrate
from serve_app.store.postgresql.refusals import is_final

logger = logging.getLogger("ray.serve")

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

TIMEOUT_S = 8.0
_ATTEMPTS = 3
_DEADLOCK = "40P01"


class StoreDown(Unavailable):
    def __init__(self) -> None:
        super().__init__("The response store is unavailable. Requests with `store: false` do not need it.")


def _cause(error: BaseException) -> BaseException:
    return error.orig or error if isinstance(error, DBAPIError) else error


def _is_outage(error: Exception) -> bool:
    """In a running replica a `SettingsError` counts as an outage too, for example after a password change."""
    return isinstance(error, SQLAlchemyError | sqlite3.Error | OSError | SettingsError)


def _is_retryable(error: DBAPIError) -> bool:
    """Whether a second attempt may succeed: after a dead pooled connection, or a lost race with a deletion."""
    lost_race = isinstance(error, IntegrityError) or getattr(error.orig, "sqlstate", None) == _DEADLOCK
    return lost_race or error.connection_invalidated


class Database:
    """The store's connection pool. A transaction runs to its end even if its caller is cancelled.

    Every failure of the database is raised as `StoreDown`.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self.engine = make_engine(url)
        self.facts: dict[str, str] = {}
        """The rows of the `facts` table, such as the sealing key. Empty until the database has been reached."""
        self._file = sqlite_file(url)
        # SQLite makes a second writer sleep and try again, which is far slower than a queue.
        self._writing: AbstractAsyncContextManager[Any] = asyncio.Lock() if self._file else nullcontext()
        self._opening: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_down = False

    async def open(self) -> None:
        """Connects and migrates.

        Raises `SettingsError` if that can never work, and `ConnectionError` if it may later.
        """
        try:
            async with asyncio.timeout(60):
                await asyncio.shield(self._opened())
        except Exception as error:
            if not _is_outage(error) and not isinstance(error, ValueError):
                raise
            self._is_down = True
            cause = _cause(error)
            is_refused = is_final(getattr(cause, "sqlstate", None), str(cause))
            is_wrong = self._file or is_refused or isinstance(error, SettingsError | ValueError)
            message = f"The store {shown(self.url)} cannot be used: {self._reason(error)}."
            raise (SettingsError if is_wrong else ConnectionError)(message) from None

    async def close(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=TIMEOUT_S)
        await self.engine.dispose()

    def check(self) -> None:
        """Raises `StoreDown` if the latest transaction failed. The run manager's sweep makes one every second."""
        if self._is_down:
            raise StoreDown

    async def read(
        self,
        work: Callable[Concatenate[Connection, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Runs queries outside a transaction. Reads that must be consistent with each other need one statement."""
        return await self._bounded(lambda connection: work(connection, *args, **kwargs), writes=False)

    async def write(
        self,
        work: Callable[Concatenate[Connection, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        return await self._bounded(lambda connection: work(connection, *args, **kwargs), writes=True)

    async def _bounded(self, work: Callable[[Connection], Result], writes: bool) -> Result:
        async def run() -> Result:
            if not self.facts:
                await asyncio.shield(self._opened())
            return await self._transaction(work, writes)

        task = self._spawn(run())
        # `wait_for` would also wait for the driver to send the cancellation to a server that does not answer.
        await asyncio.wait([task], timeout=TIMEOUT_S)
        try:
            if task.cancel():
                raise TimeoutError("it does not answer")
            result = task.result()
        except Exception as error:
            if not _is_outage(error) and self.facts:
                raise
            if not self._is_down:
                logger.error("The store %s failed: %s", shown(self.url), self._reason(error))
            self._is_down = True
            raise StoreDown from None
        if self._is_down:
            logger.warning("The store %s is back.", shown(self.url))
        self._is_down = False
        return result

    def _reason(self, error: Exception) -> str:
        if isinstance(error, ValueError):  # It may quote a part of the URL, which may be the password.
            return "its URL is malformed"
        return censored(str(_cause(error)), self.url) or "it does not answer"

    def _opened(self) -> asyncio.Task[None]:
        async def open_once() -> None:
            if self._file:
                await asyncio.to_thread(create_file, self._file)
            self.facts = await self._transaction(migrate, writes=True)

        if self._opening is None or self._opening.done():
            self._opening = self._spawn(open_once())
        return self._opening

    def _spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        def forget(task: asyncio.Task[Result]) -> None:
            self._tasks.remove(task)
            if not task.cancelled():
                task.exception()  # Its caller may be gone, and asyncio would log an unretrieved exception.

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(forget)
        return task

    async def _transaction(self, work: Callable[[Connection], Result], writes: bool, attempt: int = 1) -> Result:
        async with self._writing if writes else nullcontext(), self.engine.connect() as connection:
            try:
                if writes:
                    await connection.run_sync(begin)
                result = await connection.run_sync(work)
            except DBAPIError as error:
                if attempt == _ATTEMPTS or not _is_retryable(error):
                    raise
            else:
                await connection.commit()  # A failed commit is never retried, because it may have taken effect.
                return result
        return await self._transaction(work, writes, attempt + 1)
