"""What SQLite and PostgreSQL do differently."""

import sqlite3
import time
from contextlib import closing
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import URL, BigInteger, Connection, Double, Insert, Table, event, func, literal, select, true
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from serve_app.settings.store import sqlite_file

IDLE_LIMIT_MS = 10_000
_WAIT_S = 5
_POOL: dict[str, Any] = {"pool_size": 8, "max_overflow": 0, "hide_parameters": True}


class Now(FunctionElement[float]):
    """Unix time by the database's clock, the only one that all replicas share."""

    type = Double()
    inherit_cache = True


@compiles(Now, "sqlite")
def _sqlite_now(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(Now, "postgresql")
def _postgresql_now(*_: Any, **__: Any) -> str:
    return "date_part('epoch', statement_timestamp())"


class Lock(IntEnum):
    MIGRATION = 0x6261746F6E01
    DELETION = 0x6261746F6E02


def begin(connection: Connection) -> None:
    """Begins a write transaction. Without one, each statement commits by itself."""
    if connection.dialect.name == "postgresql":
        # The idle limit stops a frozen replica from keeping its runs locked against the one that takes them over. It is
        # set per transaction, because behind a pooler the session goes to another client next.
        connection.exec_driver_sql(f"BEGIN; SET LOCAL idle_in_transaction_session_timeout = {IDLE_LIMIT_MS}")
    else:
        connection.exec_driver_sql("BEGIN IMMEDIATE")


def lock(connection: Connection, which: Lock) -> None:
    """Takes an advisory lock until the transaction ends. SQLite needs none, because it has one writer at a time."""
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(literal(int(which), BigInteger))))


def insert_new(connection: Connection, table: Table) -> Insert:
    """Returns an INSERT that skips the rows which already exist."""
    if connection.dialect.name == "postgresql":
        # Without RETURNING, SQLAlchemy would not put the rows into one statement.
        return postgresql.insert(table).on_conflict_do_nothing().returning(true())
    return sqlite.insert(table).on_conflict_do_nothing()


def make_engine(url: str) -> AsyncEngine:
    """Creates the engine, which does not connect until it is first used."""
    return _sqlite_engine(file) if (file := sqlite_file(url)) else _postgresql_engine(url)


def create_file(file: Path) -> None:
    """Creates the SQLite file, readable only by this user. This call blocks.

    The file is put into WAL mode, so that readers never wait for the writer.
    """
    file.parent.mkdir(parents=True, exist_ok=True)
    if not file.exists():
        file.touch(0o600)
    deadline = time.monotonic() + _WAIT_S
    while True:
        try:
            with closing(sqlite3.connect(file, timeout=_WAIT_S)) as connection:
                connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            # This pragma ignores the busy timeout when another process is running it too.
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def _sqlite_engine(file: Path) -> AsyncEngine:
    # The driver would begin transactions too late to hold DDL or a read. `Database` begins them itself.
    options = {"timeout": _WAIT_S, "isolation_level": None}
    engine = create_async_engine(URL.create("sqlite+aiosqlite", database=str(file)), connect_args=options, **_POOL)

    @event.listens_for(engine.sync_engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        with closing(connection.cursor()) as cursor:
            cursor.execute("PRAGMA foreign_keys = ON")
            cursor.execute("PRAGMA synchronous = FULL")

    return engine


def _postgresql_engine(url: str) -> AsyncEngine:
    from serve_app.store.postgresql.connection import connect

    engine = create_async_engine(
        "postgresql+psycopg://", async_creator=partial(connect, url), use_native_hstore=False, **_POOL
    )
    # Insert several rows with one statement. The driver would otherwise use pipeline mode, in which a frozen replica
    # does not count as idle.
    engine.dialect.use_insertmanyvalues_wo_returning = True
    return engine
