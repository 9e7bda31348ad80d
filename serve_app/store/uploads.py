"""Queries on the files of batches, which are kept in chunks. A file is visible only to its owner."""

import time
from typing import Any

from msgspec import json
from sqlalchemy import ColumnElement, Connection, select

from serve_app.store import plain
from serve_app.store.dialects import Now
from serve_app.store.groups import alone
from serve_app.store.listing import page_of
from serve_app.store.records import PageQuery
from serve_app.store.tables import upload_chunks, uploads

CHUNK_BYTES = 2**20
_UNFINISHED_KEEP_S = 3600.0
_REMOVED_AT_ONCE = 8


def _visible(owner: str) -> ColumnElement[bool]:
    return (uploads.c.owner == owner) & uploads.c.body.is_not(None) & (uploads.c.expires_at > Now())


def begin(connection: Connection, upload_id: str, owner: str, purpose: str) -> None:
    fields = {"id": upload_id, "owner": owner, "purpose": purpose, "created_at": time.time()}
    connection.execute(uploads.insert().values(**fields, expires_at=Now() + _UNFINISHED_KEEP_S))


def add_chunk(connection: Connection, upload_id: str, position: int, data: bytes) -> None:
    plain.write(
        connection, "INSERT INTO upload_chunks (upload_id, position, data) VALUES {}", [(upload_id, position, data)]
    )


def finish(connection: Connection, upload_id: str, filename: str, size: int, keep_s: float) -> dict[str, Any]:
    """Makes the file visible, and returns its object."""
    found = connection.execute(select(uploads.c.created_at, uploads.c.purpose).where(uploads.c.id == upload_id)).one()
    body = {"id": upload_id, "object": "file", "bytes": size, "filename": filename, "purpose": found.purpose}
    body |= {"created_at": int(found.created_at), "expires_at": int(found.created_at + keep_s), "status": "processed"}
    change = uploads.update().where(uploads.c.id == upload_id)
    connection.execute(change.values(body=json.encode(body), expires_at=found.created_at + keep_s))
    return body


def get(connection: Connection, owner: str, upload_id: str) -> dict[str, Any] | None:
    body = connection.scalar(select(uploads.c.body).where(_visible(owner), uploads.c.id == upload_id))
    return json.decode(body, type=dict[str, Any]) if body else None


def chunk(connection: Connection, upload_id: str, position: int) -> bytes | None:
    """The caller must have checked the owner."""
    rows = plain.rows(
        connection, "SELECT data FROM upload_chunks WHERE upload_id = ? AND position = ?", upload_id, position
    )
    return rows[0][0] if rows else None


def page(connection: Connection, owner: str, purpose: str | None, query: PageQuery) -> list[dict[str, Any]] | None:
    rows = page_of(connection, uploads, _visible(owner), query, *([uploads.c.purpose == purpose] if purpose else []))
    return None if rows is None else [json.decode(row.body) for row in rows]


def expire(connection: Connection, owner: str, upload_id: str) -> bool:
    """Hides the file at once. `purge` then removes it, a few chunks at a time."""
    change = uploads.update().where(_visible(owner), uploads.c.id == upload_id).values(expires_at=0)
    return bool(connection.execute(change).rowcount)


@alone
def purge(connection: Connection) -> bool:
    """Deletes a little of a file that has expired. Returns whether there may be more."""
    if (upload_id := connection.scalar(select(uploads.c.id).where(uploads.c.expires_at <= Now()).limit(1))) is None:
        return False
    own = upload_chunks.c.upload_id == upload_id
    some = select(upload_chunks.c.position).where(own).limit(_REMOVED_AT_ONCE)
    if (
        connection.execute(upload_chunks.delete().where(own, upload_chunks.c.position.in_(some))).rowcount
        < _REMOVED_AT_ONCE
    ):
        connection.execute(uploads.delete().where(uploads.c.id == upload_id))
    return True
