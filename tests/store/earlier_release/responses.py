"""Responses and the chains of their turns. To anyone but its owner, a response does not exist."""

from collections.abc import Collection, Mapping

from msgspec import json
from sqlalchemy import (
    ColumnElement,
    Connection,
    Integer,
    and_,
    case,
    delete,
    exists,
    insert,
    literal_column,
    or_,
    select,
)

from serve_app.store.dialects import Lock, Now, lock
from serve_app.store.tables import conversations as conversation_table
from serve_app.store.tables import event_batches, responses, runs, turns
from tests.store.earlier_release import conversations
from tests.store.earlier_release.records import Ending, Events, History, Item, NewResponse, Stored

_PURGED_AT_ONCE = 200


def visible(owner: str) -> ColumnElement[bool]:
    return and_(responses.c.owner == owner, or_(responses.c.expires_at.is_(None), responses.c.expires_at > Now()))


def insert_response(
    connection: Connection, new: NewResponse, status: str, body: bytes, ending: Ending | None = None
) -> None:
    history = new.history
    table, base = (turns, history.parent_id) if history.parent_id else (conversation_table, history.conversation_id)
    items = new.input
    if base and connection.scalar(select(table.c.id).where(table.c.id == base)) is None:
        # What it builds on was deleted after it was read, so this turn keeps a copy.
        history, items = History(), history.items + items
    turn = {
        "id": new.id,
        "parent_id": history.parent_id,
        "conversation_id": history.conversation_id,
        "conversation_length": history.conversation_length,
        "input": json.encode(items),
        "output": ending and json.encode(ending.output),
    }
    connection.execute(insert(turns), turn)
    connection.execute(
        insert(responses).values(expires_at=Now() + ending.keep_s if ending else None),
        {"id": new.id, "owner": new.owner, "status": status, "background": new.background, "body": body},
    )


def save(connection: Connection, new: NewResponse, ending: Ending) -> None:
    """Store a response that has already ended."""
    insert_response(connection, new, ending.status, ending.body, ending)
    if ending.conversation_id:
        conversations.append(connection, ending.conversation_id, ending.conversation_items)


def get(connection: Connection, owner: str, response_id: str) -> Stored | None:
    query = select(responses.c.status, responses.c.background, responses.c.body)
    row = connection.execute(query.where(responses.c.id == response_id, visible(owner))).first()
    return None if row is None else Stored(*row)


def context(connection: Connection, owner: str, response_id: str) -> tuple[list[Item], list[Item] | None] | None:
    """All that a response was given, and its output unless it is still running. One query reads the whole chain."""
    last = select(turns.c.id, turns.c.parent_id, literal_column("0", Integer).label("depth"))
    last = last.join(responses).where(turns.c.id == response_id, visible(owner))
    chain = last.cte("chain", recursive=True)
    chain = chain.union_all(
        select(turns.c.id, turns.c.parent_id, chain.c.depth + 1).where(turns.c.id == chain.c.parent_id)
    )
    # Sorted here, so that the database need not move the items about.
    rows = connection.execute(select(turns, chain.c.depth).join(chain, chain.c.id == turns.c.id)).all()
    if not rows:
        return None
    *earlier, own = rows = sorted(rows, key=lambda row: -row.depth)
    first = rows[0]
    items = []
    if first.conversation_id:
        items = conversations.beginning(connection, first.conversation_id, first.conversation_length)
    for turn in earlier:
        items += json.decode(turn.input) + json.decode(turn.output)
    return items + json.decode(own.input), None if own.output is None else json.decode(own.output)


def items_of(connection: Connection, owner: str, response_ids: Collection[str]) -> list[Item]:
    """The responses' own input and output."""
    query = select(turns.c.input, turns.c.output).join(responses).where(turns.c.id.in_(response_ids), visible(owner))
    return [item for row in connection.execute(query) for column in row for item in json.decode(column or b"[]")]


def events(connection: Connection, after: Mapping[str, int]) -> dict[str, Events]:
    """For each response that still exists, the batches that hold an event after the given one."""
    is_new = event_batches.c.last_sequence > case(dict(after), value=responses.c.id)
    joined = responses.outerjoin(event_batches, and_(event_batches.c.response_id == responses.c.id, is_new))
    query = select(responses.c.id, responses.c.expires_at, event_batches.c.last_sequence, event_batches.c.frames)
    found: dict[str, Events] = {}
    for row in connection.execute(query.select_from(joined).where(responses.c.id.in_(after))):
        log = found.setdefault(row.id, Events([], has_ended=row.expires_at is not None))
        if row.frames is not None:
            log.batches.append((row.last_sequence, row.frames))
    for log in found.values():
        log.batches.sort()
    return found


def remove(connection: Connection, owner: str, response_id: str) -> bool:
    lock(connection, Lock.DELETION)
    ids = connection.scalars(select(responses.c.id).where(responses.c.id == response_id, visible(owner))).all()
    _remove(connection, ids)
    return bool(ids)


def purge(connection: Connection) -> bool:
    """Delete some of the responses that have expired. Returns whether there may be more."""
    lock(connection, Lock.DELETION)
    ids = connection.scalars(select(responses.c.id).where(responses.c.expires_at <= Now()).limit(_PURGED_AT_ONCE)).all()
    _remove(connection, ids)
    return len(ids) == _PURGED_AT_ONCE


def _remove(connection: Connection, ids: Collection[str]) -> None:
    """Needs the deletion lock: two deletions of siblings would each leave the parent to the other."""
    if not ids:
        return
    connection.execute(delete(runs).where(runs.c.response_id.in_(ids)))  # Every writer locks the run first.
    connection.execute(delete(responses).where(responses.c.id.in_(ids)))
    child = turns.alias("child")
    is_unused = and_(~exists().where(responses.c.id == turns.c.id), ~exists().where(child.c.parent_id == turns.c.id))
    while ids:
        change = delete(turns).where(turns.c.id.in_(ids), is_unused).returning(turns.c.parent_id)
        ids = set(filter(None, connection.scalars(change).all()))
    conversations.collect(connection)
