"""Writes are committed in groups. A store that is busy fails none, and one that is stuck fails them soon."""

import asyncio
import sqlite3
import threading
import time
from contextlib import asynccontextmanager, closing

import pytest
from sqlalchemy import insert, select

from serve_app.runs import manager
from serve_app.settings.store import sqlite_file
from serve_app.store import database, dialects, responses
from serve_app.store.database import Database
from serve_app.store.errors import StoreDown, StoreFailed
from serve_app.store.groups import MAX_WEIGHT, Batched
from serve_app.store.tables import facts
from tests.support.local import until
from tests.support.responses import check_stream
from tests.support.stores import statements


def note(connection, name):
    connection.execute(insert(facts), {"name": name, "value": "noted"})


def noted(connection):
    return set(connection.scalars(select(facts.c.name).where(facts.c.value == "noted")))


slow = Batched(lambda *_: [time.sleep(0.05)], lambda _: MAX_WEIGHT)
"""It fills a group."""


@asynccontextmanager
async def held_up(store, first=lambda _: None):
    """Writes queue up meanwhile."""
    has_begun, may_end = threading.Event(), threading.Event()
    holding = asyncio.create_task(
        store.write(lambda connection: first(connection) or has_begun.set() or may_end.wait(30))
    )
    await until(has_begun.is_set)
    try:
        yield
    finally:
        may_end.set()
        await holding


@pytest.fixture
async def own(store):
    await (opened := Database(store)).open()
    yield opened
    await opened.close()


async def test_writes_share_a_commit_and_a_bad_one_fails_alone(own):
    async def together(*writes):
        async with held_up(own):
            results = asyncio.gather(*writes, return_exceptions=True)
            await asyncio.sleep(0.01)
        return await results

    with statements() as seen:
        await together(*(own.write(note, f"a{n}") for n in range(50)))
    assert seen.count("COMMIT") == 2
    writes = [own.write(note, "b"), own.write(lambda _: 1 / 0), own.write(note, "c"), own.write(note, "a0")]
    results = await together(*writes)
    assert [type(result) for result in results] == [type(None), ZeroDivisionError, type(None), StoreFailed]
    await own.admit()
    assert len(await own.read(noted)) == 52


async def test_a_backlog_holds_new_responses_back_and_fails_none_that_runs(replica, monkeypatch):
    for module, name in ((database, "TIMEOUT_S"), (manager, "LEASE_S"), (manager, "FOREGROUND_TIMEOUT_S")):
        monkeypatch.setattr(module, name, 1.5)
    graph, _ = await replica(step_ms=10), await replica()  # The other would end a run whose lease has lapsed.
    running = [asyncio.create_task(graph.respond(stream=stream)) for stream in (True, False)]
    await until(lambda: graph.state.manager._leases.leased)
    backlog = asyncio.gather(*(graph.database.write(slow, None) for _ in range(50)))
    await asyncio.sleep(1)
    late = asyncio.create_task(graph.respond())
    await asyncio.sleep(0.3)
    assert len(graph.prompts) == 2
    await backlog
    for response in (check_stream(await running[0]), await running[1], await late):
        assert (await graph.get(f"/v1/responses/{response['id']}"))["status"] == "completed"


async def test_a_locked_file_is_busy_while_its_holder_commits_and_down_when_it_does_not(sqlite, monkeypatch):
    monkeypatch.setattr(database, "TIMEOUT_S", 1.0)
    await (own := Database(sqlite)).open()
    with closing(sqlite3.connect(sqlite_file(sqlite), isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        waiting = asyncio.create_task(own.write(note, "patient"))
        for turn in range(15):
            await asyncio.sleep(0.1)
            other.executescript(f"BEGIN IMMEDIATE; INSERT INTO facts VALUES ('{turn}', ''); COMMIT; BEGIN IMMEDIATE")
        other.execute("COMMIT")
        await waiting
        other.execute("BEGIN IMMEDIATE")
        async with asyncio.timeout(10):  # They fail together, and not one a second.
            results = await asyncio.gather(*(own.write(slow, None) for _ in range(50)), return_exceptions=True)
        assert {type(result) for result in results} == {StoreDown}
    await own.write(note, "again")
    assert await own.read(noted) == {"patient", "again"}
    await own.close()


async def test_a_deletion_that_waits_for_another_replica_holds_up_no_other_write(postgres):
    own, other = (Database(url) for url in [postgres.new_database()] * 2)
    await own.open()
    async with held_up(other, lambda connection: dialects.lock(connection, dialects.Lock.DELETION)):
        purging = asyncio.create_task(own.write(responses.purge))
        await asyncio.sleep(0.1)
        await own.write(note, "meanwhile")
        assert not purging.done()
    await purging
    await asyncio.gather(own.close(), other.close())
