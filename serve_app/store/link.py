"""One connection to the database. It belongs to one thread, and others may only watch it and interrupt it."""

import sqlite3
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, StaticPool, create_engine, event

from serve_app.settings.store import sqlite_file
from serve_app.store import reserve
from serve_app.store.dialects import create_file

IDLE_LIMIT_MS = 10_000
_BUSY_WAIT_S = 5
_LOCK_WAIT_MS = 50
"""SQLite's sleeps between attempts at the write lock grow. Starting over keeps them short, so no replica starves."""


class Link:
    connection: Connection

    def __init__(self, url: str) -> None:
        self.progress = 0
        """It rises with every sign that the database is alive."""
        self.is_open = False
        self._url = url
        self._file = sqlite_file(url)
        self.is_sqlite = self._file is not None
        self._driver: Any = None
        self._is_interrupted = False
        self._is_confined = False
        """Whether the SQLite file may not grow."""
        self._closing = threading.Lock()

    @property
    def is_lost(self) -> bool:
        return self._is_interrupted or not self.is_open or self.connection.invalidated or self._is_broken

    @property
    def _is_broken(self) -> bool:
        return not self.is_sqlite and bool(self._driver.closed)

    def open(self, *, writes: bool) -> None:
        if self._file:
            if writes:
                create_file(self._file)
            # The driver would begin transactions too late to hold DDL or a read.
            self._driver = sqlite3.connect(self._file, _BUSY_WAIT_S, isolation_level=None)
            self._cursor = self._driver.cursor()
            self.execute("PRAGMA foreign_keys = ON")
            self.execute("PRAGMA synchronous = FULL")
            if writes:
                self.execute(f"PRAGMA busy_timeout = {_LOCK_WAIT_MS}").fetchall()
        else:
            from psycopg import RawCursor

            from serve_app.store.postgresql.connection import connect

            self._driver = connect(self._url)
            self._cursor = RawCursor(self._driver)
        url, options = ("sqlite://", {}) if self._file else ("postgresql+psycopg://", {"use_native_hstore": False})
        engine = create_engine(url, creator=lambda: self._driver, poolclass=StaticPool, hide_parameters=True, **options)
        # Insert several rows with one statement. psycopg would otherwise use pipeline mode, in which a frozen replica
        # does not count as idle.
        engine.dialect.use_insertmanyvalues_wo_returning = True
        event.listen(engine, "before_cursor_execute", lambda _connection, _cursor, sql, *_: self.note(sql))
        self.connection = engine.connect().execution_options(link=self)
        self.is_open = True

    def note(self, sql: str) -> None:
        """Called before every statement."""
        if self._is_interrupted:
            raise TimeoutError("it does not answer")
        self.progress += 1

    def execute(self, sql: str, parameters: Sequence[Any] | None = None) -> Any:
        """Runs a statement on the driver itself, and returns its cursor."""
        self.note(sql)
        return self._cursor.execute(sql, parameters) if parameters else self._cursor.execute(sql)

    def begin(self) -> None:
        """Begins a write transaction. Without one, each statement commits by itself."""
        if not self._file:
            # The idle limit stops a frozen replica from keeping its runs locked against the one that takes them over.
            # It is set per transaction, because behind a pooler the session goes to another client next.
            self.execute(f"BEGIN; SET LOCAL idle_in_transaction_session_timeout = {IDLE_LIMIT_MS}")
            return
        self._mind_reserve(self._file)
        self.note("BEGIN IMMEDIATE")
        version = None
        while not self._is_interrupted:
            try:
                self._cursor.execute("BEGIN IMMEDIATE")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                    raise
            time.sleep(0.001)
            # For as long as other replicas commit, the database is only busy.
            with suppress(sqlite3.OperationalError):
                before, version = version, self._cursor.execute("PRAGMA data_version").fetchall()
                self.progress += before is not None and version != before
        raise TimeoutError("it stays locked")

    def _mind_reserve(self, file: Path) -> None:
        if reserve.may_grow(file):
            if self._is_confined:
                raise ConnectionResetError("the disk has room again")  # The jobs then get a new connection.
        elif not self._is_confined:
            # The limit becomes the present size. Overwriting what is deleted would take as much room in the journal.
            for pragma in ("max_page_count = 1", "secure_delete = FAST"):
                self._cursor.execute(f"PRAGMA {pragma}").fetchall()
            self._is_confined = True

    def roll_back(self) -> None:
        try:
            self._driver.rollback()
        except Exception:
            self.close()

    def interrupt(self) -> None:
        """Makes the running statement and all later ones fail. It does not block."""

        def break_off() -> None:
            with self._closing:
                if self._driver is not None and self.is_sqlite:
                    self._driver.interrupt()
                elif self._driver is not None:
                    from serve_app.store.postgresql.connection import break_off

                    break_off(self._driver)

        self._is_interrupted = True
        threading.Thread(target=break_off, name="store-interrupt", daemon=True).start()

    def close(self) -> None:
        with self._closing:
            if self.is_open:
                self.is_open = False
                self.connection.invalidate()  # Unlike closing, this sends nothing to a server that may be frozen.
                self.connection.close()
            elif self._driver is not None:
                self._driver.close()
            self._driver = None
