import asyncio
from contextlib import contextmanager
from unittest.mock import patch

from sqlalchemy import LargeBinary, func, select

from serve_app.store.database import Database
from serve_app.store.errors import StoreDown
from serve_app.store.link import Link
from serve_app.store.tables import metadata

TABLES = [table for table in metadata.tables.values() if table.name not in ("facts", "usage")]


async def opened(url):
    database = Database(url)
    try:
        await database.open()
    finally:
        await database.close()


async def row_counts(graph):
    """Of the tables that are not empty."""

    def count(connection):
        return {table.name: connection.scalar(select(func.count()).select_from(table)) for table in TABLES}

    return {name: rows for name, rows in (await graph.database.read(count)).items() if rows}


async def stored_bytes(graph):
    columns = [column for table in TABLES for column in table.c if isinstance(column.type, LargeBinary)]
    return await graph.database.read(
        lambda connection: sum(connection.scalar(select(func.sum(func.length(c)))) or 0 for c in columns)
    )


@contextmanager
def statements():
    """Of all replicas in this process."""
    seen, note = [], Link.note
    with patch.object(Link, "note", lambda link, sql: seen.append(sql.strip()) or note(link, sql)):
        yield seen


async def settled(graph, response_id, seconds=60):
    async with asyncio.timeout(seconds):
        while (response := await graph.get(f"/v1/responses/{response_id}"))["status"] in ("queued", "in_progress"):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    return response


@contextmanager
def cut_off(graph):
    """The replica lives on, but the others cannot tell it from a dead one."""

    async def fail(*_, **__):
        raise StoreDown

    graph.database._bounded = fail
    try:
        yield
    finally:
        del graph.database._bounded
