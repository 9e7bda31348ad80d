"""Queries on batches and their lines. As with runs, a write has no effect once another replica has taken the lease."""

import time
import uuid
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from msgspec import json
from sqlalchemy import ColumnElement, Connection, Row, func, select, tuple_

from deployments.contracts.events import Usage
from serve_app.store import plain, uploads, usage
from serve_app.store.dialects import Now
from serve_app.store.groups import alone, urgent
from serve_app.store.listing import page_of
from serve_app.store.records import PageQuery
from serve_app.store.tables import batch_lines, batches
from serve_app.store.usage import UsageRow

Batch = dict[str, Any]
"""OpenAI's batch object."""

_PAGE_LINES = 500
_PAGE_BYTES = 2 * 2**20


class Lost(Exception):
    """Another replica has the batch now, or it has ended."""


@dataclass(frozen=True)
class Claim:
    id: str
    owner: str
    limits: bytes | None
    token: str


class Line(NamedTuple):
    number: int
    prefix: bytes
    failed: bool | None
    """None until it has been answered."""
    data: bytes


class Answer(NamedTuple):
    number: int
    failed: bool
    data: bytes
    charge: UsageRow | None = None


def _visible(owner: str) -> ColumnElement[bool]:
    return (batches.c.owner == owner) & (batches.c.expires_at.is_(None) | (batches.c.expires_at > Now()))


def _shown(row: Row[Any]) -> Batch:
    batch: Batch = json.decode(row.body)
    is_cancelling = row.cancelling_at and row.expires_at is None
    return batch | {"cancelling_at": row.cancelling_at} | ({"status": "cancelling"} if is_cancelling else {})


def create(connection: Connection, owner: str, batch: Batch, limits: bytes | None, most: int) -> bool:
    """Returns False if the owner has `most` that have not ended."""
    if connection.scalar(select(func.count()).where(batches.c.owner == owner, batches.c.expires_at.is_(None))) >= most:  # type: ignore[operator]
        return False
    fields = {
        "id": batch["id"],
        "owner": owner,
        "created_at": time.time(),
        "body": json.encode(batch),
        "limits": limits,
    }
    connection.execute(batches.insert().values(**fields, token="", lease_until=0))
    return True


def get(connection: Connection, owner: str, batch_id: str) -> Batch | None:
    row = connection.execute(select(batches).where(_visible(owner), batches.c.id == batch_id)).first()
    return _shown(row) if row else None


def page(connection: Connection, owner: str, query: PageQuery) -> list[Batch] | None:
    rows = page_of(connection, batches, _visible(owner), query)
    return None if rows is None else list(map(_shown, rows))


def cancel(connection: Connection, owner: str, batch_id: str) -> Batch | None:
    change = batches.update().where(batches.c.owner == owner, batches.c.id == batch_id, batches.c.expires_at.is_(None))
    connection.execute(change.where(batches.c.cancelling_at.is_(None)).values(cancelling_at=int(time.time())))
    return get(connection, owner, batch_id)


def free(connection: Connection) -> list[tuple[str, str, bool]]:
    """The id and the owner of each batch that no replica has, oldest first, and whether it is being cancelled."""
    query = select(batches.c.id, batches.c.owner, batches.c.cancelling_at).order_by(batches.c.created_at)
    rows = connection.execute(query.where(batches.c.expires_at.is_(None), batches.c.lease_until <= Now()))
    return [(batch_id, owner, cancelling_at is not None) for batch_id, owner, cancelling_at in rows]


@alone
def claim(connection: Connection, batch_id: str, lease_s: float) -> Claim | None:
    token = uuid.uuid4().hex
    change = batches.update().where(
        batches.c.id == batch_id, batches.c.expires_at.is_(None), batches.c.lease_until <= Now()
    )
    change = change.values(token=token, lease_until=Now() + lease_s)
    row = connection.execute(change.returning(batches.c.owner, batches.c.limits)).first()
    return Claim(batch_id, row.owner, row.limits, token) if row else None


@urgent
def renew(connection: Connection, held: Claim, lease_s: float) -> Batch:
    """Locks the batch for this transaction, and returns it. A `lease_s` of 0 gives it up."""
    change = batches.update().where(
        batches.c.id == held.id, batches.c.token == held.token, batches.c.expires_at.is_(None)
    )
    if (row := connection.execute(change.values(lease_until=Now() + lease_s).returning(batches)).first()) is None:
        raise Lost
    return _shown(row)


def _save(connection: Connection, batch: Batch, **columns: Any) -> None:
    connection.execute(batches.update().where(batches.c.id == batch["id"]).values(body=json.encode(batch), **columns))


def add_lines(connection: Connection, held: Claim, lease_s: float, lines: list[Line]) -> None:
    renew(connection, held, lease_s)
    into = "INSERT INTO batch_lines (batch_id, number, prefix, failed, data, size) VALUES {} ON CONFLICT DO NOTHING"
    plain.write(connection, into, [(held.id, *line, len(line.data)) for line in lines])


def update(connection: Connection, held: Claim, lease_s: float, fields: Batch) -> None:
    _save(connection, renew(connection, held, lease_s) | fields)


def _lines(connection: Connection, batch_id: str, wanted: list[ColumnElement[bool]], *order: Any) -> list[Line]:
    own = batch_lines.c.batch_id == batch_id
    query = select(batch_lines.c.number, batch_lines.c.size).where(own, *wanted).order_by(*order)
    found = connection.execute(query.limit(_PAGE_LINES)).all()
    before = accumulate((size for _, size in found), initial=0)
    numbers = [number for (number, _), size in zip(found, before, strict=False) if size < _PAGE_BYTES]
    query = select(*(batch_lines.c[name] for name in Line._fields)).where(own, batch_lines.c.number.in_(numbers))
    return [Line._make(row) for row in connection.execute(query.order_by(*order))]


def unanswered(connection: Connection, batch_id: str, after: Line | None) -> list[Line]:
    """The next few, in the order of their prefixes."""
    order = batch_lines.c.prefix, batch_lines.c.number
    later = [tuple_(*order) > (after.prefix, after.number)] if after else []
    return _lines(connection, batch_id, [batch_lines.c.failed.is_(None), *later], *order)


def in_order(connection: Connection, batch_id: str, after: int) -> list[Line]:
    """The next few, in the order of the input file."""
    return _lines(connection, batch_id, [batch_lines.c.number > after], batch_lines.c.number)


def answer(connection: Connection, held: Claim, lease_s: float, answers: list[Answer]) -> list[UsageRow]:
    """Stores the answers of lines that have none, charges for those, and returns the charges."""
    batch = renew(connection, held, lease_s)
    change = """
        UPDATE batch_lines SET failed = column3, data = column4, size = column5
        FROM (VALUES {}) AS given WHERE batch_id = column1 AND number = column2"""
    query = select(batch_lines.c.number).where(batch_lines.c.batch_id == held.id, batch_lines.c.failed.is_(None))
    still_open = set(connection.scalars(query.where(batch_lines.c.number.in_([each.number for each in answers]))))
    new = [each for each in answers if each.number in still_open]
    plain.write(connection, change, [(held.id, each.number, each.failed, each.data, len(each.data)) for each in new])
    usage.add(connection, charges := [each.charge for each in new if each.charge])
    for each in new:
        batch["request_counts"]["failed" if each.failed else "completed"] += 1
    for used in (charge.usage for charge in charges):
        _add_usage(batch["usage"], used)
    _save(connection, batch)
    return charges


def _add_usage(total: dict[str, Any], used: Usage) -> None:
    total["input_tokens"] += used.prompt_tokens
    total["input_tokens_details"]["cached_tokens"] += used.cached_tokens
    total["output_tokens"] += used.output_tokens
    total["output_tokens_details"]["reasoning_tokens"] += used.reasoning_tokens
    total["total_tokens"] += used.prompt_tokens + used.output_tokens


def end(connection: Connection, held: Claim, fields: Batch, files: list[tuple[str, str, int]], keep_s: float) -> None:
    """`files` are the id, the name and the size of each result. They become visible together with the ending."""
    batch = renew(connection, held, 0) | fields
    for file in files:
        uploads.finish(connection, *file, keep_s)
    _save(connection, batch, expires_at=Now() + keep_s)


@alone
def purge(connection: Connection) -> bool:
    """Deletes some lines of a batch that has ended, or else those that have expired. Returns whether there is more."""
    has_lines = select(batch_lines.c.number).where(batch_lines.c.batch_id == batches.c.id).exists()
    if ended := connection.scalar(select(batches.c.id).where(batches.c.expires_at.is_not(None), has_lines).limit(1)):
        own = batch_lines.c.batch_id == ended
        some = select(batch_lines.c.number).where(own).limit(_PAGE_LINES)
        connection.execute(batch_lines.delete().where(own, batch_lines.c.number.in_(some)))
        return True
    connection.execute(batches.delete().where(batches.c.expires_at <= Now()))
    return False
