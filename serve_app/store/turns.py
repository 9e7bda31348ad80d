"""Queries that read the turns of responses: their inputs and outputs, and what they build on."""

from collections.abc import Collection
from typing import Any

from msgspec import json
from sqlalchemy import Connection

from serve_app.store import files, plain, shared
from serve_app.store.marks import VISIBLE, spellings
from serve_app.store.records import Item, Turn

_COLUMNS = "turns.id, turns.parent_id, conversation_id, conversation_length, input, output"


def is_visible(connection: Connection, owner: str, response_id: str) -> bool:
    query = f"SELECT 1 FROM responses WHERE {VISIBLE} AND id = ?"
    return bool(plain.rows(connection, query, *spellings(owner), response_id))


def chain(connection: Connection, turn_id: str, limit: int) -> dict[str, Turn]:
    """Returns a turn and those before it, at most `limit` in all. The caller must have checked its owner."""
    query = f"""
        WITH RECURSIVE chain (id, parent_id, depth) AS (
            SELECT id, parent_id, 1 FROM turns WHERE id = ?
            UNION ALL
            SELECT turns.id, turns.parent_id, depth + 1 FROM chain JOIN turns ON turns.id = chain.parent_id
            WHERE depth < ?
        )
        SELECT {_COLUMNS} FROM chain JOIN turns ON turns.id = chain.id"""
    return _turns(connection, plain.rows(connection, query, turn_id, limit))


def get(connection: Connection, owner: str, response_id: str) -> Turn | None:
    query = f"SELECT {_COLUMNS} FROM responses JOIN turns ON turns.id = responses.id WHERE {VISIBLE} AND turns.id = ?"
    return _turns(connection, plain.rows(connection, query, *spellings(owner), response_id)).get(response_id)


def outputs(connection: Connection, owner: str, response_ids: Collection[str]) -> list[Item]:
    query = f"""
        SELECT JOINED(output) FROM responses JOIN turns ON turns.id = responses.id
        WHERE {VISIBLE} AND responses.id IN ({{}})"""
    rows = plain.rows_for(connection, query, response_ids, *spellings(owner))
    return [item for (joined,) in rows for output in json.decode(b"[%b]" % (joined or b"")) for item in output]


def _turns(connection: Connection, rows: list[Any]) -> dict[str, Turn]:
    """Leaves out a turn that was deleted after its row was read."""
    lists = shared.read(connection, "input", [row[0] for row in rows if not row[4]])
    found = {}
    for turn_id, parent_id, conversation_id, length, own, output in rows:
        if own or turn_id in lists:
            given = json.decode(own) if own else list(map(json.decode, lists[turn_id]))
            found[turn_id] = Turn(
                turn_id, parent_id, conversation_id, length or 0, given, output and json.decode(output)
            )
    files.put_back(connection, {turn_id: turn.input for turn_id, turn in found.items()})
    return found
