"""Queries on recorded requests. An `owner` of None stands for every key."""

from dataclasses import dataclass
from hashlib import sha256

from sqlalchemy import ColumnElement, Connection, func, select

from serve_app.store import plain
from serve_app.store.groups import alone
from serve_app.store.tables import recording_ids, recordings

_TRIM_BATCH_SIZE = 200
_BYTES_PER_ID = 150


@dataclass(frozen=True)
class NewRecording:
    id: str
    owner: str
    at: float
    known_as: set[str]
    summary: bytes
    data: bytes

    @property
    def size(self) -> int:
        return len(self.summary) + len(self.data) + _BYTES_PER_ID * (1 + len(self.known_as))


def _hashed(known_as: str) -> str:
    return sha256(known_as.encode()).hexdigest()[:32]


def _readable(owner: str | None, since: float) -> list[ColumnElement[bool]]:
    return [recordings.c.at > since, *([] if owner is None else [recordings.c.owner == owner])]


def _known_as(given: str) -> ColumnElement[bool]:
    return recordings.c.id.in_(select(recording_ids.c.recording_id).where(recording_ids.c.known_as == _hashed(given)))


def insert(connection: Connection, new: NewRecording) -> None:
    into = "INSERT INTO recordings (id, owner, at, size, summary, data) VALUES {}"
    plain.write(connection, into, [(new.id, new.owner, new.at, new.size, new.summary, new.data)])
    into = "INSERT INTO recording_ids (known_as, recording_id) VALUES {}"
    plain.write(connection, into, [(_hashed(each), new.id) for each in new.known_as | {new.id}])


def get(connection: Connection, owner: str | None, since: float, known_as: str) -> bytes | None:
    """The newest with this id."""
    query = select(recordings.c.data).where(_known_as(known_as), *_readable(owner, since))
    data: bytes | None = connection.scalar(query.order_by(recordings.c.at.desc()).limit(1))
    return data


def summaries(
    connection: Connection, owner: str | None, since: float, before: float, known_as: str | None, limit: int
) -> list[bytes]:
    query = select(recordings.c.summary).where(recordings.c.at < before, *_readable(owner, since))
    query = query.where(_known_as(known_as)) if known_as else query
    return list(connection.scalars(query.order_by(recordings.c.at.desc()).limit(limit)))


def remove(connection: Connection, owner: str | None, known_as: str) -> bool:
    return bool(connection.execute(recordings.delete().where(_known_as(known_as), *_readable(owner, 0))).rowcount)


def excess(connection: Connection, since: float, max_bytes: float) -> list[str]:
    """Some that are too old. Or else, while all are too large, the oldest of the key that has the most."""
    oldest = select(recordings.c.id, recordings.c.size).order_by(recordings.c.at).limit(_TRIM_BATCH_SIZE)
    if expired := list(connection.scalars(oldest.where(recordings.c.at <= since))):
        return expired
    by_owner = select(func.sum(recordings.c.size), recordings.c.owner).group_by(recordings.c.owner)
    sizes = sorted((int(size), owner) for size, owner in connection.execute(by_owner))
    if (surplus := sum(size for size, _ in sizes) - max_bytes) <= 0:
        return []
    (largest, owner), ids = sizes[-1], []
    surplus = min(surplus, largest - sizes[-2][0] + 1) if len(sizes) > 1 else surplus
    for recording_id, size in connection.execute(oldest.where(recordings.c.owner == owner)).all():
        if surplus > 0:
            ids.append(recording_id)
            surplus -= size
    return ids


@alone
def remove_all(connection: Connection, ids: list[str]) -> None:
    plain.change(connection, "DELETE FROM recordings WHERE id IN ({})", ids)
