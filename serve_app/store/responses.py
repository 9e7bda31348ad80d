"""Queries that store, read and delete responses. A response is visible only to its owner."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from msgspec import json
from sqlalchemy import Connection, and_, case, select

from serve_app.store import conversations, plain, shared, turns
from serve_app.store.dialects import Lock, lock
from serve_app.store.drafts import MAX_SHARED_ITEMS, Draft
from serve_app.store.files import taken_apart
from serve_app.store.groups import Batched, alone
from serve_app.store.marks import OFFSET_OF_RESPONSE, OWNER_PREFIX, TIME_OFFSET, VISIBLE, spellings
from serve_app.store.packing import Packer, decompressed, lacks_echo
from serve_app.store.records import EventBatches, FinalRecord, ItemHistory, StoredResponse
from serve_app.store.shared import Kind, TextList
from serve_app.store.tables import event_batches, responses

_PURGE_BATCH_SIZE = 200


@dataclass(frozen=True)
class Insertion:
    draft: Draft
    status: str
    body: bytes
    ending: FinalRecord | None = None


def insert(connection: Connection, insertions: list[Insertion]) -> None:
    histories = [each.draft.new.history for each in insertions]
    parents = {history.parent_id for history in histories if history.parent_id}
    bases = plain.listed(connection, "SELECT LISTED(id) FROM turns WHERE id IN ({})", parents)
    named = {history.conversation_id for history in histories if history.conversation_id}
    bases |= plain.listed(connection, "SELECT LISTED(id) FROM conversations WHERE id IN ({})", named)
    turn_rows, response_rows = [], []
    uses: list[tuple[str, Kind, TextList]] = []
    for each, history in zip(insertions, histories, strict=True):
        new, own, lists, ending = each.draft.new, each.draft.input, each.draft.lists, each.ending
        if (base := history.parent_id or history.conversation_id) and base not in bases:
            # The previous response or the conversation was deleted after it was read, so this turn holds all items.
            items, files = taken_apart(history.items + new.input)
            if files:
                lists = lists | {"files": TextList(new.owner, files)}
            if len(items) > MAX_SHARED_ITEMS:
                own, lists = json.encode(items), {kind: texts for kind, texts in lists.items() if kind != "input"}
            elif items:
                own, lists = b"", lists | {"input": TextList(new.owner, items)}
            history = ItemHistory()
        uses += [(new.id, kind, texts) for kind, texts in lists.items()]
        built_on = history.parent_id, history.conversation_id, history.conversation_length
        turn_rows.append((new.id, *built_on, own, ending and ending.output))
        keep_s = float(ending.keep_s) if ending else -1.0
        response_rows.append((new.id, OWNER_PREFIX + new.owner, each.status, new.background, each.body, keep_s))
    shared.add(connection, uses)
    into = "INSERT INTO turns (id, parent_id, conversation_id, conversation_length, input, output) VALUES {}"
    plain.write(connection, into, turn_rows)
    into = f"""
        INSERT INTO responses (id, owner, status, background, body, expires_at)
        SELECT column1, column2, column3, column4, column5,
            CASE WHEN column6 >= 0 THEN NOW() + {TIME_OFFSET} + column6 END
        FROM (VALUES {{}}) AS given"""
    plain.write(connection, into, response_rows)


def finish(connection: Connection, endings: Mapping[str, FinalRecord]) -> None:
    """Gives running responses their final records."""
    change = f"""
        UPDATE responses SET status = column2, body = column3, expires_at = NOW() + {OFFSET_OF_RESPONSE} + column4
        FROM (VALUES {{}}) AS given WHERE id = column1"""
    plain.write(connection, change, [(key, end.status, end.body, float(end.keep_s)) for key, end in endings.items()])
    change = "UPDATE turns SET output = column2 FROM (VALUES {}) AS given WHERE id = column1"
    plain.write(connection, change, [(key, ending.output) for key, ending in endings.items()])
    _join_conversations(connection, endings.values())


def _save(connection: Connection, ended: list[tuple[Draft, FinalRecord]]) -> list[None]:
    insert(connection, [Insertion(draft, ending.status, ending.body, ending) for draft, ending in ended])
    _join_conversations(connection, [ending for _, ending in ended])
    return [None] * len(ended)


save = Batched(_save, lambda ended: ended[0].weight)
"""Stores a response that has already ended."""


def _join_conversations(connection: Connection, endings: Collection[FinalRecord]) -> None:
    # In the order of their ids, so that two replicas do not deadlock.
    for ending in sorted(endings, key=lambda ending: ending.conversation_id or ""):
        if ending.conversation_id:
            conversations.append(connection, ending.conversation_id, ending.conversation_items)


def packer_of(connection: Connection, response_id: str) -> Packer:
    return Packer(shared.read(connection, "echo", [response_id]).get(response_id, ()))


def get(connection: Connection, owner: str, response_id: str) -> StoredResponse | None:
    query = f"""
        SELECT status, background, body, output FROM responses JOIN turns ON turns.id = responses.id
        WHERE {VISIBLE} AND responses.id = ?"""
    if not (rows := plain.rows(connection, query, *spellings(owner), response_id)):
        return None
    [(status, background, body, output)] = rows
    packer = Packer()
    if lacks_echo(body) and not (packer := packer_of(connection, response_id)).echoed:
        return None  # It was deleted between the two queries.
    return StoredResponse(status, bool(background), packer.unpack(body, output))


def events(connection: Connection, after: Mapping[str, int]) -> dict[str, EventBatches]:
    """For each response that still exists, returns the batches with an event above its sequence number in `after`."""
    is_new = event_batches.c.last_sequence > case(dict(after), value=responses.c.id)
    joined = responses.outerjoin(event_batches, and_(event_batches.c.response_id == responses.c.id, is_new))
    query = select(responses.c.id, responses.c.expires_at, event_batches.c.last_sequence, event_batches.c.frames)
    found: dict[str, EventBatches] = {}
    for row in connection.execute(query.select_from(joined).where(responses.c.id.in_(after))).all():
        log = found.setdefault(row.id, EventBatches([], has_ended=row.expires_at is not None))
        if row.frames is not None:
            log.batches.append((row.last_sequence, decompressed(row.frames)))
    for log in found.values():
        log.batches.sort()
    packed = [key for key, log in found.items() if any(lacks_echo(frames) for _, frames in log.batches)]
    echoed = shared.read(connection, "echo", packed)
    for key in packed:
        if key in echoed:
            found[key].batches[:] = [(last, Packer(echoed[key]).unpack(data)) for last, data in found[key].batches]
        else:  # It was deleted between the two queries.
            del found[key]
    return found


@alone
def remove(connection: Connection, owner: str, response_id: str) -> bool:
    lock(connection, Lock.DELETION)
    if is_found := turns.is_visible(connection, owner, response_id):
        _remove(connection, [response_id])
    return is_found


@alone
def purge(connection: Connection) -> bool:
    """Delete some of the responses that have expired. Returns whether there may be more."""
    lock(connection, Lock.DELETION)
    query = f"""
        SELECT id FROM responses WHERE expires_at <= NOW()
        UNION ALL
        SELECT id FROM responses WHERE expires_at BETWEEN {TIME_OFFSET} AND NOW() + {TIME_OFFSET}
        AND expires_at <= NOW() + {OFFSET_OF_RESPONSE}
        LIMIT {_PURGE_BATCH_SIZE}"""
    if ids := [response_id for (response_id,) in plain.rows(connection, query)]:
        _remove(connection, ids)
    return len(ids) == _PURGE_BATCH_SIZE


def _remove(connection: Connection, ids: Collection[str]) -> None:
    """Deletes responses, and then every turn and every text that nothing builds on any more.

    The caller must hold the deletion lock. Otherwise two concurrent deletions of siblings would each see the other
    child, and both would keep the parent.
    """
    plain.change(connection, "DELETE FROM runs WHERE response_id IN ({})", ids)  # Every writer locks the run first.
    plain.change(connection, "DELETE FROM responses WHERE id IN ({})", ids)
    shared.release(connection, "echo", ids)
    change = """
        DELETE FROM turns WHERE id IN ({}) AND NOT EXISTS (SELECT 1 FROM responses WHERE responses.id = turns.id)
        AND NOT EXISTS (SELECT 1 FROM turns AS child WHERE child.parent_id = turns.id) RETURNING id, parent_id"""
    deleted = []
    while rows := plain.rows_for(connection, change, ids):
        deleted += [turn_id for turn_id, _ in rows]
        ids = {parent_id for _, parent_id in rows if parent_id}
    shared.release(connection, "input", deleted)
    shared.release(connection, "files", deleted)
    conversations.collect(connection)
