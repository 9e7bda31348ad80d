"""Queries on the chat completions that were created with `store: true`. One is visible only to its owner."""

import time
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any

from msgspec import json
from sqlalchemy import ColumnElement, Connection, select

from serve_app.store import plain, shared
from serve_app.store.dialects import Lock, Now, lock
from serve_app.store.groups import alone
from serve_app.store.listing import page_of
from serve_app.store.records import PageQuery
from serve_app.store.shared import TextList
from serve_app.store.tables import completions

Completion = dict[str, Any]

_PURGE_BATCH_SIZE = 200


@dataclass(frozen=True)
class Filter:
    model: str | None
    metadata: dict[str, str]


def _hashed(*texts: str) -> str:
    return sha256(json.encode(texts)).hexdigest()[:32]


def _pairs(metadata: dict[str, str]) -> str:
    return " ".join(_hashed(*pair) for pair in metadata.items())


def _visible(owner: str, completion_id: str) -> ColumnElement[bool]:
    return (completions.c.id == _hashed(owner, completion_id)) & (completions.c.expires_at > Now())


def save(connection: Connection, owner: str, completion: Completion, messages: TextList, keep_s: float) -> None:
    """A client that chooses the ids may use one again. The later completion then replaces the earlier."""
    key = _hashed(owner, completion["id"])
    if plain.rows(connection, "SELECT 1 FROM completions WHERE id = ?", key):
        _remove(connection, [key])
    fields = {"id": key, "owner": owner, "model": completion["model"], "metadata": _pairs(completion["metadata"])}
    times = {"created_at": time.time(), "expires_at": Now() + keep_s}
    connection.execute(completions.insert().values(**fields, **times, body=json.encode(completion)))
    shared.add(connection, [(key, "input", messages)])


def get(connection: Connection, owner: str, completion_id: str) -> bytes | None:
    body: bytes | None = connection.scalar(select(completions.c.body).where(_visible(owner, completion_id)))
    return body


def messages(connection: Connection, owner: str, completion_id: str) -> list[bytes] | None:
    key = connection.scalar(select(completions.c.id).where(_visible(owner, completion_id)))
    return shared.read(connection, "input", [key]).get(key) if key else None


def page(connection: Connection, owner: str, wanted: Filter, query: PageQuery) -> list[bytes] | None:
    visible = (completions.c.owner == owner) & (completions.c.expires_at > Now())
    filters = [completions.c.metadata.contains(_hashed(*pair)) for pair in wanted.metadata.items()]
    filters += [completions.c.model == wanted.model] if wanted.model else []
    query = replace(query, after=query.after and _hashed(owner, query.after))
    rows = page_of(connection, completions, visible, query, *filters)
    return None if rows is None else [row.body for row in rows]


def set_metadata(connection: Connection, owner: str, completion_id: str, metadata: dict[str, str]) -> bytes | None:
    if (body := get(connection, owner, completion_id)) is None:
        return None
    body = json.encode(json.decode(body) | {"metadata": metadata})
    connection.execute(
        completions.update().where(_visible(owner, completion_id)).values(body=body, metadata=_pairs(metadata))
    )
    return body


@alone
def remove(connection: Connection, owner: str, completion_id: str) -> bool:
    if key := connection.scalar(select(completions.c.id).where(_visible(owner, completion_id))):
        _remove(connection, [key])
    return key is not None


@alone
def purge(connection: Connection) -> bool:
    """Deletes some that have expired. Returns whether there may be more."""
    expired = select(completions.c.id).where(completions.c.expires_at <= Now()).limit(_PURGE_BATCH_SIZE)
    if keys := list(connection.scalars(expired)):
        _remove(connection, keys)
    return len(keys) == _PURGE_BATCH_SIZE


def _remove(connection: Connection, keys: list[str]) -> None:
    lock(connection, Lock.DELETION)
    plain.change(connection, "DELETE FROM completions WHERE id IN ({})", keys)
    shared.release(connection, "input", keys)
