"""Running plain SQL on the driver, for the statements that every turn needs. `dialects.translated` has the notation.

SQLAlchemy takes longer to build and run a statement than the database takes for it. And a thread must win back the
interpreter's lock after each call into the driver, which for SQLite means after each row. That takes milliseconds while
the event loop is busy. So these functions put many rows into one statement, and queries join many rows into one.

Values are always passed as parameters. `{}` in a statement stands for the placeholders of a list of them.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

from sqlalchemy import Connection

from serve_app.store.dialects import translated
from serve_app.store.link import Link

_MAX_KEYS = 1000
_MAX_ROWS = 256
_FEW_ROWS = 16


@lru_cache(maxsize=512)
def _statement(sql: str, is_sqlite: bool, count: int, width: int) -> str:
    one = f"({', '.join('?' * width)})" if width else "?"
    return translated(sql.replace("{}", ", ".join([one] * count)), is_sqlite)


def _run(connection: Connection, sql: str, parameters: Sequence[Any], count: int = 0, width: int = 0) -> Any:
    link: Link = connection.get_execution_options()["link"]
    return link.execute(_statement(sql, link.is_sqlite, count, width), parameters)


def _for_keys(connection: Connection, sql: str, keys: Collection[str], first: Sequence[Any]) -> Iterator[Any]:
    keys = list(keys)
    for start in range(0, len(keys), _MAX_KEYS):
        some = keys[start : start + _MAX_KEYS]
        yield _run(connection, sql, [*first, *some], len(some))


def rows(connection: Connection, sql: str, *parameters: Any) -> list[Any]:
    found: list[Any] = _run(connection, sql, parameters).fetchall()
    return found


def rows_for(connection: Connection, sql: str, keys: Collection[str], *first: Any) -> list[Any]:
    """Runs a query with `IN ({})`. `first` are the parameters before that."""
    return [row for cursor in _for_keys(connection, sql, keys, first) for row in cursor.fetchall()]


def listed(connection: Connection, sql: str, keys: Collection[str], *first: Any) -> set[str]:
    """Like `rows_for`, for a query whose one column is `LISTED`."""
    return {value for (values,) in rows_for(connection, sql, keys, *first) if values for value in values.split(",")}


def change(connection: Connection, sql: str, keys: Collection[str], *first: Any) -> int:
    """Like `rows_for`, for a statement that returns nothing. Returns how many rows it changed."""
    return sum(cursor.rowcount for cursor in _for_keys(connection, sql, keys, first))


def write(connection: Connection, sql: str, values: Sequence[Sequence[Any]]) -> None:
    """Runs a statement with `VALUES {}`."""
    start = 0
    while left := len(values) - start:
        # SQLite keeps the last values of each statement in memory, so there must be few different ones.
        count = left if left <= _FEW_ROWS else min(_MAX_ROWS, 2 ** (left.bit_length() - 1))
        _run(connection, sql, list(chain.from_iterable(values[start : start + count])), count, len(values[0]))
        start += count
