"""From format 1 to 2: the migration, and living beside a release that knows only format 1."""

import asyncio
import json
import shutil
import signal
import sys
from pathlib import Path

import pytest
from alembic import command, config
from sqlalchemy import create_engine, insert, inspect, select, text

from serve_app.runs import manager
from serve_app.runs.journal import model_key
from serve_app.settings.store import sqlite_file
from serve_app.store import migrate, tables
from tests.store.earlier_release import conversations as earlier_conversations
from tests.store.earlier_release import responses as earlier_responses
from tests.store.earlier_release import runs as earlier_runs
from tests.store.test_sharing import FIELDS, entries
from tests.support.local import LocalGraph, until
from tests.support.responses import check_stream
from tests.support.scripted import scripted_model
from tests.support.stores import row_counts, settled

FILES = Path(__file__).with_name("files")
KILLED = """
import asyncio, os, signal, sys
from serve_app.store.database import Database
from serve_app.store.link import Link
Link.note = lambda _, sql: sql == "COMMIT" and os.kill(os.getpid(), signal.SIGKILL)
asyncio.run(Database(sys.argv[1]).open())
"""


@pytest.fixture
def earlier(store, tmp_path):
    """An engine on a store of format 1 with the rows that ed78528 wrote."""
    if file := sqlite_file(store):
        file.parent.mkdir()
        shutil.copy(FILES / "format-1.db", file)
    engine = create_engine(store.replace("postgresql:", "postgresql+psycopg:"))
    if not file:
        sample = create_engine(f"sqlite:///{shutil.copy(FILES / 'format-1.db', tmp_path)}")
        with engine.begin() as target, sample.begin() as source:
            settings = config.Config(attributes={"connection": target})
            settings.set_main_option("script_location", str(Path(migrate.__file__).with_name("migrations")))
            command.upgrade(settings, "1")
            target.execute(tables.facts.delete())
            for table in tables.metadata.sorted_tables:
                if inspect(source).has_table(table.name):
                    target.execute(
                        insert(table), source.execute(select(table).order_by(text("rowid"))).mappings().all()
                    )
        sample.dispose()
    yield engine
    engine.dispose()


async def test_a_store_opens_whole_after_its_migration_was_killed(store, earlier):
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", KILLED, store)
    assert await process.wait() == -signal.SIGKILL
    kept, model = json.loads((FILES / "format-1.json").read_bytes()), scripted_model()
    with earlier.begin() as connection:
        assert connection.scalar(text("SELECT version_num FROM format_version")) == "1"
        assert not inspect(connection).has_table("texts")
        connection.execute(tables.runs.update().values(model=model_key(model.spec)))
    async with LocalGraph(model, store=store, keys=["ops=secret"]) as graph:
        graph.http.headers["authorization"] = "Bearer secret"
        resumed = check_stream(await graph.get(f"/v1/responses/{kept['running']}", stream=True))
        for path, body in kept["bodies"].items():
            assert (await graph.http.get(path)).text == body
        for request, prompt in kept["prompts"]:
            await graph.respond(**request)
            assert graph.last_prompt() == prompt
    # The run was taken over, and ended in the format in which it began.
    with earlier.begin() as connection:
        assert json.loads(earlier_responses.get(connection, "ops", resumed["id"]).body) == resumed
        batches = earlier_responses.events(connection, {resumed["id"]: -1})[resumed["id"]].batches
        assert json.loads(batches[-1][1].rpartition(b"data: ")[2])["response"] == resumed
        assert earlier_responses.context(connection, "ops", resumed["id"])[1]


async def test_the_earlier_release_keeps_its_own_responses_and_never_touches_the_new_ones(
    replica, earlier, monkeypatch
):
    monkeypatch.setattr(manager, "PURGE_S", float("inf"))
    with earlier.begin() as connection:
        connection.execute(tables.runs.delete())
    graph = await replica(step_ms=2, keys=["ops=secret"], response_ttl_days=1e-12)
    lasting = await replica(name="another", keys=["ops=secret"])
    for each in (graph, lasting):
        each.http.headers["authorization"] = "Bearer secret"
    old_id = json.loads((FILES / "format-1.json").read_bytes())["prompts"][0][0]["previous_response_id"]
    conversation = (await lasting.post("/v1/conversations"))["id"]
    chained = await lasting.respond(entries(20), previous_response_id=old_id, **FIELDS)
    joined = await lasting.respond(conversation=conversation)
    await graph.respond(entries(20), **FIELDS)  # It expires at once.
    released = await graph.respond("Sing.", background=True, instructions=FIELDS["instructions"])
    await until(graph.engine.running)
    await graph.state.manager.close()
    path = f"/v1/responses/{chained['id']}/input_items?limit=100"
    counts, items = await row_counts(graph), (await lasting.http.get(path)).text

    with earlier.begin() as connection:
        for new_id in (chained["id"], joined["id"], released["id"]):
            assert earlier_responses.get(connection, "ops", new_id) is None
            assert earlier_responses.context(connection, "ops", new_id) is None
            assert earlier_responses.items_of(connection, "ops", [new_id]) == []
            assert not earlier_responses.remove(connection, "ops", new_id)
        assert earlier_runs.free(connection, [model_key(graph.model.spec)], 0) == []
        earlier_responses.purge(connection)
        assert len(earlier_conversations.history(connection, "ops", conversation).items) == 3
        assert earlier_responses.context(connection, "ops", old_id)
        assert connection.scalar(select(tables.facts.c.value).where(tables.facts.c.name == "oldest_reader")) == "1"
    assert await row_counts(graph) == counts

    with earlier.begin() as connection:
        assert earlier_responses.remove(connection, "ops", old_id)
    fresh = await replica(keys=["ops=secret"])
    fresh.http.headers["authorization"] = "Bearer secret"
    assert (await fresh.http.get(path)).text == items
    assert (await settled(fresh, released["id"]))["instructions"] == FIELDS["instructions"]
