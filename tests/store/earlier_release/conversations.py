"""Conversations and their items. To anyone but its owner, a conversation does not exist."""

from msgspec import json
from sqlalchemy import ColumnElement, Connection, Row, and_, delete, exists, insert, select, update

from serve_app.store.dialects import Lock, lock
from serve_app.store.tables import conversation_items as items
from serve_app.store.tables import conversations, turns
from tests.store.earlier_release.records import Conversation, History, Item, Page, new_id

_IDS_AT_ONCE = 5000


def _visible(owner: str, conversation_id: str) -> ColumnElement[bool]:
    return and_(conversations.c.id == conversation_id, conversations.c.owner == owner, ~conversations.c.deleted)


def _record(row: Row[*tuple[object, ...]] | None) -> Conversation | None:
    return None if row is None else Conversation(row.id, row.created_at, json.decode(row.metadata))


def create(connection: Connection, owner: str, conversation: Conversation, first_items: list[Item]) -> None:
    row = {"id": conversation.id, "created_at": conversation.created_at, "metadata": json.encode(conversation.metadata)}
    connection.execute(insert(conversations), row | {"owner": owner, "length": 0, "deleted": False})
    append(connection, conversation.id, first_items)


def get(connection: Connection, owner: str, conversation_id: str) -> Conversation | None:
    return _record(connection.execute(select(conversations).where(_visible(owner, conversation_id))).first())


def set_metadata(
    connection: Connection, owner: str, conversation_id: str, metadata: dict[str, str]
) -> Conversation | None:
    change = update(conversations).where(_visible(owner, conversation_id)).values(metadata=json.encode(metadata))
    return _record(connection.execute(change.returning(conversations)).first())


def remove(connection: Connection, owner: str, conversation_id: str) -> bool:
    """Its items stay for as long as a stored response builds on them."""
    lock(connection, Lock.DELETION)
    change = update(conversations).where(_visible(owner, conversation_id)).values(deleted=True, metadata=b"{}")
    found = connection.execute(change).rowcount > 0
    collect(connection)
    return found


def collect(connection: Connection) -> None:
    is_needed = exists().where(turns.c.conversation_id == conversations.c.id)
    connection.execute(delete(conversations).where(conversations.c.deleted, ~is_needed))


def append(connection: Connection, conversation_id: str, new: list[Item]) -> list[Item]:
    """Returns the items as stored: one whose id is taken gets another. A deleted conversation takes none."""
    grow = update(conversations).where(conversations.c.id == conversation_id, ~conversations.c.deleted)
    grow = grow.values(length=conversations.c.length + len(new))
    if not new or (length := connection.scalar(grow.returning(conversations.c.length))) is None:
        return []
    taken: set[str] = set()
    for start in range(0, len(new), _IDS_AT_ONCE):
        ids = [item["id"] for item in new[start : start + _IDS_AT_ONCE]]
        query = select(items.c.id).where(items.c.conversation_id == conversation_id, items.c.id.in_(ids))
        taken.update(connection.scalars(query))
    new = [item | {"id": new_id(item["id"].partition("_")[0][:8])} if item["id"] in taken else item for item in new]
    rows = [
        {"conversation_id": conversation_id, "position": position, "id": item["id"], "item": json.encode(item)}
        for position, item in enumerate(new, start=length - len(new))
    ]
    connection.execute(insert(items), rows)
    return new


def add_items(connection: Connection, owner: str, conversation_id: str, new: list[Item]) -> list[Item] | None:
    return append(connection, conversation_id, new) if get(connection, owner, conversation_id) else None


def history(connection: Connection, owner: str, conversation_id: str) -> History | None:
    query = select(conversations.c.length, items.c.item).select_from(conversations.outerjoin(items))
    rows = connection.execute(query.where(_visible(owner, conversation_id)).order_by(items.c.position)).all()
    if not rows:
        return None
    found = [json.decode(row.item) for row in rows if row.item is not None]
    return History(found, conversation_id=conversation_id, conversation_length=rows[0].length)


def beginning(connection: Connection, conversation_id: str, length: int) -> list[Item]:
    """What is left of the first `length` items."""
    query = select(items.c.item).where(items.c.conversation_id == conversation_id, items.c.position < length)
    return list(map(json.decode, connection.scalars(query.order_by(items.c.position))))


def list_items(connection: Connection, conversation_id: str, page: Page) -> list[Item] | None:
    """One more than the page's limit, if there are more. None if `after` is not among them."""
    query = select(items.c.item).where(items.c.conversation_id == conversation_id)
    if page.after is not None:
        start = connection.scalar(query.with_only_columns(items.c.position).where(items.c.id == page.after))
        if start is None:
            return None
        query = query.where(items.c.position > start if page.ascending else items.c.position < start)
    query = query.order_by(items.c.position if page.ascending else items.c.position.desc()).limit(page.limit + 1)
    return list(map(json.decode, connection.scalars(query)))


def get_item(connection: Connection, conversation_id: str, item_id: str) -> Item | None:
    query = select(items.c.item).where(items.c.conversation_id == conversation_id, items.c.id == item_id)
    item: Item | None = json.decode(connection.scalar(query) or b"null")
    return item


def remove_item(connection: Connection, conversation_id: str, item_id: str) -> bool:
    change = delete(items).where(items.c.conversation_id == conversation_id, items.c.id == item_id)
    return connection.execute(change).rowcount > 0
