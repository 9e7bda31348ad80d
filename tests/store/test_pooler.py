"""The store behind PgBouncer in transaction mode, with fewer server connections than clients."""

import asyncio
import threading
import time
from contextlib import AsyncExitStack

import pytest
from sqlalchemy import func, select, text

from deployments.contracts.errors import SettingsError
from serve_app.runs import manager
from serve_app.store import database, dialects, link
from serve_app.store.database import Database
from serve_app.store.errors import StoreDown
from serve_app.store.postgresql.connection import connect
from tests.support.local import until
from tests.support.pgbouncer import PgBouncer
from tests.support.responses import check_stream, said
from tests.support.stores import cut_off, opened, settled, statements


@pytest.fixture
def pooler(postgres, request):
    with PgBouncer(postgres, **getattr(request, "param", {})) as pooler:
        yield pooler


@pytest.fixture
def store(pooler):
    return pooler.new_database()


@pytest.fixture
async def client(store):
    async with AsyncExitStack() as stack:

        async def start(query=""):
            stack.push_async_callback((new := Database(store + query)).close)
            await new.open()
            return new

        yield start


def show(connection, setting):
    return connection.scalar(text(f"SHOW {setting}"))


def has_several_rows(seen, table):
    """In one statement, that is. The limit on idle transactions does not hold in the middle of a pipeline."""
    return any(line.startswith(f"INSERT INTO {table}") and "), (" in line for line in seen)


async def test_replicas_that_start_at_once_migrate_once(client):
    replicas = await asyncio.gather(*(client() for _ in range(6)))
    assert len({replica.facts["sealing_key"] for replica in replicas}) == 1


async def test_chains_and_conversations_grow_side_by_side_on_several_replicas(replica):
    graphs = [await replica(), await replica()]
    conversation = (await graphs[0].post("/v1/conversations"))["id"]

    async def chain(number):
        ids = [None]
        for turn in range(4):
            fields = {"previous_response_id": ids[-1], "max_output_tokens": 16}
            ids.append((await graphs[turn % 2].respond(f"{number}.{turn}", **fields))["id"])
        await graphs[0].openai().responses.delete(ids[2])
        await graphs[1].post(f"/v1/conversations/{conversation}/items", items=[{"role": "user", "content": "a"}] * 2)
        items = (await graphs[0].get(f"/v1/responses/{ids[-1]}/input_items", order="asc"))["data"]
        return [item["content"][0]["text"] for item in items if item.get("role") == "user"]

    with statements() as seen:
        assert await asyncio.gather(*map(chain, range(8))) == [[f"{n}.{turn}" for turn in range(4)] for n in range(8)]
    assert has_several_rows(seen, "conversation_items")
    assert len((await graphs[0].get(f"/v1/conversations/{conversation}/items", limit=100))["data"]) == 16


async def test_background_runs_are_taken_over(replica, monkeypatch):
    monkeypatch.setattr(manager, "LEASE_S", 1.0)
    one, other = await replica(step_ms=2), await replica()
    undisturbed = said(await other.respond("Sing."))
    with statements() as seen:
        queued = await asyncio.gather(*(one.respond("Sing.", background=True) for _ in range(3)))
        await until(lambda: has_several_rows(seen, "run_steps"))
    with cut_off(one):
        streams = await asyncio.gather(*(other.get(f"/v1/responses/{run['id']}", stream=True) for run in queued))
    assert [said(check_stream(events)) for events in streams] == [undisturbed] * 3
    assert len(other.prompts) == 4


async def test_a_restart_of_the_pooler_loses_nothing(replica, pooler):
    graph = await replica(step_ms=2)
    stored = await graph.respond(max_output_tokens=16)
    path = f"/v1/responses/{stored['id']}"
    running = await graph.respond("Sing.", background=True)
    await until(graph.engine.running)
    pooler.stop()
    await graph.get(path, 503)
    with pytest.raises(ConnectionError):
        await opened(graph.database.url)
    pooler.start()
    await until(lambda: not graph.database._is_down)
    assert await graph.get(path) == stored
    assert (await settled(graph, running["id"]))["status"] == "completed"
    check_stream(await graph.get(f"/v1/responses/{running['id']}", stream=True))


async def test_connections_that_died_with_the_pooler_fail_no_request(client, pooler):
    own = await client()
    await asyncio.gather(*(own.read(show, "jit") for _ in range(8)))
    pooler.stop()
    pooler.start()
    assert await asyncio.gather(*(own.write(show, "server_encoding") for _ in range(8))) == ["UTF8"] * 8


@pytest.mark.parametrize("pooler", [{"default_pool_size": 1}], indirect=True)
async def test_settings_do_not_reach_the_next_client_of_the_session(client, store):
    own = await client("&timezone=Asia/Tokyo")
    with await asyncio.to_thread(connect, store) as stranger:
        for setting, value in {"idle_in_transaction_session_timeout": "10s", "timezone": "Asia/Tokyo"}.items():
            for _ in range(2):
                assert await own.write(show, setting) == value
                assert stranger.execute(f"SHOW {setting}").fetchone() != (value,)


async def test_a_frozen_replica_loses_its_locks(client, monkeypatch):
    frozen, other = await client(), await client()
    monkeypatch.setattr(link, "IDLE_LIMIT_MS", 500)
    has_lock, thawed = threading.Event(), threading.Event()

    def freeze(connection):
        dialects.lock(connection, dialects.Lock.DELETION)
        has_lock.set()
        thawed.wait(30)

    writing = asyncio.create_task(frozen.write(freeze))
    await until(has_lock.is_set)
    started = time.monotonic()
    await other.write(dialects.lock, dialects.Lock.DELETION)
    assert time.monotonic() - started > 0.25
    thawed.set()
    with pytest.raises(StoreDown):
        await writing


async def test_statements_that_take_too_long_are_cancelled_and_free_the_pool(client, monkeypatch):
    own = await client()
    await asyncio.gather(*(own.read(show, "jit") for _ in range(2)))
    with monkeypatch.context() as patch:
        patch.setattr(database, "TIMEOUT_S", 0.5)
        sleeps = [run(lambda connection: connection.scalar(select(func.pg_sleep(60)))) for run in (own.read, own.write)]
        assert [type(error) for error in await asyncio.gather(*sleeps, return_exceptions=True)] == [StoreDown] * 2
    assert await own.read(show, "server_encoding") == "UTF8"


async def test_the_poolers_refusals_are_final(pooler, store):
    for url, reason in {
        store.replace("hush", "wrong", 1): "authentication failed",
        store.replace("baton:", "nobody:"): "authentication failed",
        pooler.url("none"): 'database "none" does not exist',
        pooler.url("postgres", "sslmode=disable"): "SSL required",
        pooler.url("postgres", "channel_binding=require"): "channel binding",
        f"{store}&work_mem=1MB": "unsupported startup parameter",
    }.items():
        with pytest.raises(SettingsError, match=reason) as error:
            await opened(url)
        assert "hush" not in str(error.value)


@pytest.mark.parametrize("pooler", [{"max_client_conn": 1}], indirect=True)
async def test_a_full_pooler_may_have_room_later(store):
    with await asyncio.to_thread(connect, store), pytest.raises(ConnectionError, match="no more connections"):
        await opened(store)
