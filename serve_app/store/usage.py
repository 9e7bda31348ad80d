"""Queries on the tokens that each key has used, by model and hour."""

import time
from collections.abc import Sequence
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import astuple
from sqlalchemy import Connection, func, literal_column, select

from deployments.contracts.events import Usage
from serve_app.store import plain
from serve_app.store.tables import usage

HOUR_S = 3600
COUNTS = ("requests", "prompt_tokens", "cached_tokens", "output_tokens", "reasoning_tokens")

_UPSERT = f"""
    INSERT INTO usage (hour, owner, model, writer, {", ".join(COUNTS)}) VALUES {{}}
    ON CONFLICT (hour, owner, model, writer) DO UPDATE SET """
_ADD = _UPSERT + ", ".join(f"{name} = usage.{name} + excluded.{name}" for name in COUNTS)
_RAISE = _UPSERT + ", ".join(
    f"{name} = CASE WHEN usage.{name} > excluded.{name} THEN usage.{name} ELSE excluded.{name} END" for name in COUNTS
)


class UsageRow(Struct, array_like=True, frozen=True):
    hour: int
    key: str
    model: str
    writer: str
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def place(self) -> tuple[int, str, str, str]:
        return self.hour, self.key, self.model, self.writer

    @property
    def usage(self) -> Usage:
        return Usage(*astuple(self)[5:])

    def plus(self, *usages: Usage, requests: int = 0) -> Self:
        tokens = map(sum, zip(*map(astuple, [self.usage, *usages]), strict=True))
        return type(self)(*self.place, self.requests + requests, *tokens)


def this_hour() -> int:
    return int(time.time()) // HOUR_S * HOUR_S


def save_totals(connection: Connection, rows: list[UsageRow]) -> None:
    """The rows are their writer's totals so far. So saving one twice, or an older one later, changes nothing."""
    plain.write(connection, _RAISE, list(map(astuple, rows)))


def add(connection: Connection, rows: list[UsageRow]) -> None:
    """For a transaction that can take effect only once."""
    sums: dict[tuple[int, str, str, str], UsageRow] = {}
    for row in rows:
        sums[row.place] = sums[row.place].plus(row.usage, requests=row.requests) if row.place in sums else row
    plain.write(connection, _ADD, list(map(astuple, sums.values())))


def totals(
    connection: Connection, by: Sequence[str], span: tuple[int, int], key: str | None, model: str | None, limit: int
) -> list[dict[str, Any]]:
    """The sums over the hours that begin in `span`. `by` has any of `hour`, `day`, `key` and `model`."""
    day = usage.c.hour - usage.c.hour % literal_column(str(24 * HOUR_S))
    columns = {"hour": usage.c.hour, "day": day, "key": usage.c.owner, "model": usage.c.model}
    groups = [columns[name] for name in by]
    query = select(*groups, *(func.sum(usage.c[name]) for name in COUNTS))
    query = query.where(usage.c.hour >= span[0], usage.c.hour < span[1])
    query = query.where(*(column == value for column, value in ((usage.c.owner, key), (usage.c.model, model)) if value))
    return [
        dict(zip(by, row, strict=False)) | {name: int(n or 0) for name, n in zip(COUNTS, row[len(by) :], strict=True)}
        for row in connection.execute(query.group_by(*groups).order_by(*groups).limit(limit))
    ]
