"""A store on a disk that is read-only or full, and errors that are no outage."""

import subprocess
import sys

import pytest
from sqlalchemy import text

from serve_app.store.errors import StoreFailed
from tests.support.programs import program
from tests.support.server import ROOT


@pytest.mark.parametrize("scenario", ["read_only nothing", "read_only file", "read_only journal", "full -"])
def test_the_store_comes_back_by_itself(tmp_path, scenario):
    name, argument = scenario.split()
    own_mounts = [program("unshare"), "--map-root-user", "--mount"]
    command = [*own_mounts, sys.executable, "-m", "tests.store.on_own_disk", name, tmp_path, argument]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert ran.returncode == 0, ran.stderr[-3000:]


async def test_an_error_that_is_no_outage_is_not_reported_as_one(replica):
    graph = await replica()
    await graph.database.write(lambda connection: connection.execute(text("DROP TABLE completions")).close())
    refusal = await graph.http.get("/v1/chat/completions")
    assert (refusal.status_code, "retry-after" in refusal.headers, "completions" in refusal.text) == (500, False, False)
    await graph.respond()
    with pytest.raises(StoreFailed) as raised:
        await graph.database.read(lambda connection: connection.execute(text("SELECT 1 FROM completions")))
    assert "completions" in raised.value.cause
