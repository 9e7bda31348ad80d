"""What SQLite and PostgreSQL do differently."""

import re
import sqlite3
import time
from contextlib import closing
from enum import IntEnum
from itertools import count
from pathlib import Path
from typing import Any

from sqlalchemy import BigInteger, Connection, Double, func, literal, select
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

_WAIT_S = 5
_SQLITE_NOW = "((julianday('now') - 2440587.5) * 86400.0)"
_POSTGRESQL_NOW = "date_part('epoch', statement_timestamp())"
_SQLITE_WORDS = {
    r"NOW\(\)": _SQLITE_NOW,
    r"LISTED\((.+?)\)": r"group_concat(\1, ',')",
    r"JOINED\((.+?)\)": r"CAST(group_concat(\1, ',') AS BLOB)",
}
_POSTGRESQL_WORDS = {
    r"NOW\(\)": _POSTGRESQL_NOW,
    r"LISTED\((.+?)\)": r"string_agg(CAST(\1 AS text), ',')",
    r"JOINED\((.+?)\)": r"string_agg(\1, CAST(',' AS bytea))",
}


def translated(sql: str, is_sqlite: bool) -> str:
    """Returns a plain statement in a database's own dialect.

    A parameter is written `?`, and `NOW()` stands for `Now`. `LISTED(column)` joins a column's values with commas into
    a text, and `JOINED(column)` does so for bytes. Those in one query see the rows in the same order.
    """
    for word, meaning in (_SQLITE_WORDS if is_sqlite else _POSTGRESQL_WORDS).items():
        sql = re.sub(word, meaning, sql)
    numbers = count(1)
    return sql if is_sqlite else re.sub(r"\?", lambda _: f"${next(numbers)}", sql)


class Now(FunctionElement[float]):
    """Unix time by the database's clock, the only one that all replicas share."""

    type = Double()
    inherit_cache = True


@compiles(Now, "sqlite")
def _sqlite_now(*_: Any, **__: Any) -> str:
    return _SQLITE_NOW


@compiles(Now, "postgresql")
def _postgresql_now(*_: Any, **__: Any) -> str:
    return _POSTGRESQL_NOW


class Lock(IntEnum):
    MIGRATION = 0x6261746F6E01
    DELETION = 0x6261746F6E02


def lock(connection: Connection, which: Lock) -> None:
    """Takes an advisory lock until the transaction ends. SQLite needs none, because it has one writer at a time."""
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(literal(int(which), BigInteger))))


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
