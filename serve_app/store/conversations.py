"""Queries on conversations and their items. A conversation is visible only to its owner."""

from msgspec import json
from sqlalchemy import ColumnElement, Connection, Row, and_, delete, exists, insert, select, update

from serve_app.store import files, plain, shared
from serve_app.store.dialects import Lock, lock
from serve_app.store.groups import alone
from serve_app.store.records import ConversationRecord, ConversationTail, Item, PageQuery, new_id
from serve_app.store.tables import conversation_items as items
from serve_app.store.tables import conversations, turns


def _visible(owner: str, conversation_id: str) -> ColumnElement[bool]:
    return and_(conversations.c.id == conversation_id, conversations.c.owner == owner, ~conversations.c.deleted)


def _record(row: Row[*tuple[object, ...]] | None) -> ConversationRecord | None:
    return None if row is None else ConversationRecord(row.id, row.created_at, json.decode(row.metadata))


def _user(conversation_id: str, item_id: str) -> str:
    """The id under which an item uses its files."""
    return f"{conversation_id}/{item_id}"


def _whole(connection: Connection, conversation_id: str, found: list[Item]) -> list[Item]:
    files.put_back(connection, {_user(conversation_id, item["id"]): [item] for item in found})
    return found


def create(connection: Connection, owner: str, conversation: ConversationRecord, first_items: list[Item]) -> None:
    row = {"id": conversation.id, "created_at": conversation.created_at, "metadata": json.encode(conversation.metadata)}
    connection.execute(insert(conversations), row | {"owner": owner, "length": 0, "deleted": False})
    append(connection, conversation.id, first_items)


def get(connection: Connection, owner: str, conversation_id: str) -> ConversationRecord | None:
    return _record(connection.execute(select(conversations).where(_visible(owner, conversation_id))).first())


def set_metadata(
    connection: Connection, owner: str, conversation_id: str, metadata: dict[str, str]
) -> ConversationRecord | None:
    change = update(conversations).where(_visible(owner, conversation_id)).values(metadata=json.encode(metadata))
    return _record(connection.execute(change.returning(conversations)).first())


@alone
def remove(connection: Connection, owner: str, conversation_id: str) -> bool:
    """Marks a conversation as deleted. Its items are kept for as long as a stored response builds on them."""
    lock(connection, Lock.DELETION)
    change = update(conversations).where(_visible(owner, conversation_id)).values(deleted=True, metadata=b"{}")
    found = connection.execute(change).rowcount > 0
    collect(connection)
    return found


def collect(connection: Connection) -> None:
    is_needed = exists().where(turns.c.conversation_id == conversations.c.id)
    unused = select(conversations.c.id).where(conversations.c.deleted, ~is_needed)
    gone = connection.execute(
        select(items.c.conversation_id, items.c.id).where(items.c.conversation_id.in_(unused))
    ).all()
    deleted = set(
        connection.scalars(
            delete(conversations).where(conversations.c.deleted, ~is_needed).returning(conversations.c.id)
        )
    )
    shared.release(connection, "files", [_user(*row) for row in gone if row[0] in deleted])


def append(connection: Connection, conversation_id: str, new: list[Item]) -> list[Item]:
    """Appends items and returns them as stored.

    An item whose id is already taken gets a new id. Nothing is appended to a deleted conversation.
    """
    grow = "UPDATE conversations SET length = length + ? WHERE id = ? AND NOT deleted RETURNING length, owner"
    if not new or not (grown := plain.rows(connection, grow, len(new), conversation_id)):
        return []
    query = "SELECT LISTED(id) FROM conversation_items WHERE conversation_id = ? AND id IN ({})"
    taken = plain.listed(connection, query, [item["id"] for item in new], conversation_id)
    new = [item | {"id": new_id(item["id"].partition("_")[0][:8])} if item["id"] in taken else item for item in new]
    [(length, owner)] = grown
    rows, uses = [], list[tuple[str, shared.Kind, shared.TextList]]()
    for position, item in enumerate(new, start=length - len(new)):
        [own], held = files.taken_apart([item])
        rows.append((conversation_id, position, item["id"], json.encode(own)))
        uses += [(_user(conversation_id, item["id"]), "files", shared.TextList(owner, held))] if held else []
    shared.add(connection, uses)
    plain.write(connection, "INSERT INTO conversation_items (conversation_id, position, id, item) VALUES {}", rows)
    return new


def add_items(connection: Connection, owner: str, conversation_id: str, new: list[Item]) -> list[Item] | None:
    return append(connection, conversation_id, new) if get(connection, owner, conversation_id) else None


def tail(connection: Connection, conversation_id: str, start: int) -> ConversationTail | None:
    """Returns the items from the position `start` on. The caller must check the owner."""
    query = """
        SELECT owner, deleted, length, earlier.count, later.positions, later.items FROM conversations,
        (SELECT count(*) AS count FROM conversation_items WHERE conversation_id = ? AND position < ?) AS earlier,
        (SELECT LISTED(position) AS positions, JOINED(item) AS items FROM conversation_items
         WHERE conversation_id = ? AND position >= ?) AS later
        WHERE id = ?"""
    if not (rows := plain.rows(connection, query, conversation_id, start, conversation_id, start, conversation_id)):
        return None
    [(owner, is_deleted, length, earlier, positions, joined)] = rows
    found = dict(sorted(zip(json.decode(f"[{positions or ''}]"), json.decode(b"[%b]" % (joined or b"")), strict=True)))
    whole = _whole(connection, conversation_id, list(found.values()))
    return ConversationTail(None if is_deleted else owner, length, earlier, list(found), whole)


def list_items(connection: Connection, conversation_id: str, page: PageQuery) -> list[Item] | None:
    """Returns a page of items, plus one more if there is a next page. Returns None if `after` names no item."""
    query = select(items.c.item).where(items.c.conversation_id == conversation_id)
    if page.after is not None:
        start = connection.scalar(query.with_only_columns(items.c.position).where(items.c.id == page.after))
        if start is None:
            return None
        query = query.where(items.c.position > start if page.ascending else items.c.position < start)
    query = query.order_by(items.c.position if page.ascending else items.c.position.desc()).limit(page.limit + 1)
    return _whole(connection, conversation_id, list(map(json.decode, connection.scalars(query))))


def get_item(connection: Connection, conversation_id: str, item_id: str) -> Item | None:
    query = select(items.c.item).where(items.c.conversation_id == conversation_id, items.c.id == item_id)
    return next(iter(_whole(connection, conversation_id, list(map(json.decode, connection.scalars(query))))), None)


@alone
def remove_item(connection: Connection, conversation_id: str, item_id: str) -> bool:
    lock(connection, Lock.DELETION)
    shared.release(connection, "files", [_user(conversation_id, item_id)])
    change = delete(items).where(items.c.conversation_id == conversation_id, items.c.id == item_id)
    return connection.execute(change).rowcount > 0
