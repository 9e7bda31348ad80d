"""Opening a database, and living without it."""

import asyncio
import json
import shutil
import sqlite3
import stat
import sys
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from deployments.contracts.errors import SettingsError
from serve_app.runs.journal import model_key
from serve_app.settings.store import sqlite_file
from serve_app.store import database, migrate
from serve_app.store.tables import metadata
from tests.support.local import LocalGraph, until
from tests.support.responses import check_stream, said
from tests.support.scripted import scripted_model
from tests.support.stores import opened, settled

FILES = Path(__file__).with_name("files")
OPEN = """
import asyncio, sys, alembic.command
from serve_app.store.database import Database
async def main():
    database = Database(sys.argv[1])
    print(flush=True), sys.stdin.read()
    await database.open()
    print(database.facts["sealing_key"])
    await database.close()
asyncio.run(main())
"""


async def test_processes_that_start_at_once_migrate_once(store):
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    processes = [await asyncio.create_subprocess_exec(sys.executable, "-c", OPEN, store, **pipes) for _ in range(4)]
    for process in processes:
        await process.stdout.readline()
    for process in processes:
        process.stdin.close()
    keys = {await process.stdout.read() for process in processes}
    assert [await process.wait() for process in processes] == [0] * 4
    assert len(keys) == 1


async def test_the_migrations_give_the_tables_that_the_code_uses(replica):
    def differences(connection):
        return compare_metadata(
            MigrationContext.configure(connection, opts={"version_table": "format_version"}), metadata
        )

    assert await (await replica()).database.read(differences) == []


async def test_a_newer_format_is_used_unless_it_says_that_it_cannot_be(replica, store):
    first = await replica()
    response = await first.respond()

    async def run(*statements):
        await first.database.write(lambda connection: [connection.execute(text(line)) for line in statements])

    await run("UPDATE format_version SET version_num = '99'", "ALTER TABLE responses ADD COLUMN later TEXT")
    for graph in (first, await replica()):
        await graph.respond(previous_response_id=response["id"])
    await run("UPDATE facts SET value = '99' WHERE name = 'oldest_reader'")
    with pytest.raises(SettingsError, match="format 99, which only a newer release"):
        await opened(store)


@pytest.mark.parametrize("version", range(1, migrate.FORMAT + 1))
async def test_what_an_earlier_release_stored_opens_whole(version, tmp_path):
    """`files/write.py` made each pair of files. They are never written again."""
    kept = json.loads((FILES / f"format-{version}.json").read_bytes())
    shutil.copy(FILES / f"format-{version}.db", tmp_path / "store.db")
    model = scripted_model()
    with closing(sqlite3.connect(tmp_path / "store.db")) as connection, connection:
        connection.execute("UPDATE runs SET model = ?", [model_key(model.spec)])  # The model is in another folder here.
    async with LocalGraph(model, store=f"sqlite:///{tmp_path}/store.db", keys=["ops=secret"]) as graph:
        graph.http.headers["authorization"] = "Bearer secret"
        assert check_stream(await graph.get(f"/v1/responses/{kept['running']}", stream=True))["status"] == "completed"
        for path, body in kept["bodies"].items():
            assert (await graph.http.get(path)).text == body
        for request, prompt in kept["prompts"]:
            await graph.respond(**request)
            assert graph.last_prompt() == prompt


async def test_a_new_file_is_private_and_a_foreign_one_is_refused_unharmed(sqlite, tmp_path):
    await opened(sqlite)
    assert stat.S_IMODE(sqlite_file(sqlite).stat().st_mode) == 0o600
    (tmp_path / "notes").write_text("High water at noon.\n" * 99)
    with pytest.raises(SettingsError, match="not a database"):
        await opened(f"sqlite:///{tmp_path}/notes")
    assert (tmp_path / "notes").read_text() == "High water at noon.\n" * 99


async def test_a_wrong_url_is_named_without_its_password(postgres):
    with pytest.raises(SettingsError, match='database "none" does not exist') as error:
        await opened(f"postgresql://baton:hush@127.0.0.1:{postgres.port}/none?sslmode=disable&password=hush")
    assert "hush" not in str(error.value)


@pytest.mark.parametrize("outage", ["stopped", "frozen"])
async def test_while_the_database_is_down_only_what_needs_it_fails(postgres, monkeypatch, outage):
    monkeypatch.setattr(database, "TIMEOUT_S", 1.0)
    async with LocalGraph(scripted_model(step_ms=2), store=postgres.new_database()) as graph:
        stored = await graph.respond()
        running = await graph.respond("Sing.", background=True)
        await until(graph.engine.running)
        with getattr(postgres, outage)():
            reply = await graph.http.get(f"/v1/responses/{stored['id']}")
            assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
            for fields in ({}, {"stream": True}, {"background": True}):
                await graph.respond(**fields, status=503)
            await graph.post("/v1/conversations", 503)
            await graph.chat()
            unstored = await graph.respond(store=False)
            assert unstored["output"][0]["encrypted_content"] == stored["output"][0]["encrypted_content"]
        await until(lambda: not graph.database._is_down)
        assert said(await settled(graph, running["id"])) == said(await graph.respond("Sing."))
        check_stream(await graph.get(f"/v1/responses/{running['id']}", stream=True))


async def test_a_replica_that_started_during_an_outage_recovers(postgres):
    graph = LocalGraph(scripted_model(), store=postgres.new_database())
    with postgres.stopped():
        with pytest.raises(ConnectionError):
            await graph.database.open()
        graph.state.start()
        await graph.respond(status=503)
        assert "encrypted_content" not in (await graph.respond(store=False))["output"][0]
    await until(lambda: not graph.database._is_down)
    assert (await graph.respond())["output"][0]["encrypted_content"]
    await graph.state.close()
