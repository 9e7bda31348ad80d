"""Paging through an owner's rows in the order of their creation."""

from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Table, select, tuple_

from serve_app.store.records import PageQuery


def page_of(
    connection: Connection, table: Table, visible: ColumnElement[bool], query: PageQuery, *filters: ColumnElement[bool]
) -> list[Row[Any]] | None:
    """One more than the limit if there are more, or None if `after` is the id of no visible row."""
    order = table.c.created_at, table.c.id
    found = select(table).where(visible, *filters)
    if query.after:
        if (after := connection.execute(select(*order).where(visible, table.c.id == query.after)).first()) is None:
            return None
        found = found.where(tuple_(*order) > tuple(after) if query.ascending else tuple_(*order) < tuple(after))
    found = found.order_by(*(column if query.ascending else column.desc() for column in order))
    return list(connection.execute(found.limit(query.limit + 1)))
