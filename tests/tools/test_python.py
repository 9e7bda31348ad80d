"""The sandbox's walls, tried from inside against what the test itself has set up."""

import asyncio
import socket
import subprocess
import tempfile
from pathlib import Path

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from serve_app.tools import meta
from serve_app.tools.bundled.states import States
from tests.support import research
from tests.support.local import until
from tests.support.server import BATON

KEY = "sandbox-key"


@pytest.fixture(scope="module")
def server():
    research.need_bubblewrap()
    caps = ["--timeout", 2, "--memory-mib", 256, "--processes", 8, "--max-output", 1000, "--max-responses", 2]
    with research.bundled("python", *caps, env={"BATON_TOOLS_KEY": KEY}) as server:
        yield server


@pytest.fixture
async def run(server):
    async def call(tool, arguments, response):
        async with (
            httpx2.AsyncClient(headers={"authorization": f"Bearer {KEY}"}, timeout=30) as http,
            Client(streamable_http_client(f"{server.url}/mcp", http_client=http)) as client,
        ):
            return await client.call_tool(tool, arguments, meta={meta.RESPONSE: response})

    async def run(code, response="a"):
        return (await call("python", {"code": code}, response)).content[0].text

    yield run
    for response in "abc":
        await call("end_response", {}, response)
    await until(lambda: len(server.processes()) == 1, 5)


async def test_state_lasts_for_one_response(run):
    assert await run("x = 6\nopen('f', 'w').write('é')\nx * 7") == "42\n"
    assert await run("print(x, open('/mnt/data/f').read())") == "6 é\n"
    assert await run("x", "b") == (
        'Traceback (most recent call last):\n  File "<cell 1>", line 1, in <module>\n'
        "    x\nNameError: name 'x' is not defined\n"
    )
    assert "busy with 2 other responses" in await run("1", "c")
    for code, error in (("input()", "EOFError"), ("raise SystemExit", "SystemExit"), ("def f(:", "SyntaxError")):
        assert error in await run(code)
    assert await run("x") == "6\n"


async def test_the_standard_library_works(run):
    code = """import decimal, hashlib, multiprocessing, sqlite3, subprocess, sys
def square(n): return n * n
with multiprocessing.Pool(2) as pool: print(pool.map(square, [2, 3]))
subprocess.run([sys.executable, "-c", "print(5)"]).returncode"""
    assert await run(code) == "[4, 9]\n5\n0\n"
    assert await run("import asyncio\nx = await asyncio.sleep(0, sys.argv)\nx") == "['']\n"


async def test_there_is_no_network_no_host_file_and_no_environment(run, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "ConnectionRefusedError" in await run(
            f"import socket; socket.create_connection({listener.getsockname()})"
        )
    paths = [str(tmp_path), __file__, "/etc", "/proc", "/sys", "/home", "/bin/sh"]
    assert await run(f"import os; [path for path in {paths} if os.path.exists(path)], dict(os.environ)") == "([], {})\n"
    for path in ("'/new'", "'/dev/new'", "os.__file__ + '.new'"):
        assert "Read-only file system" in await run(f"open({path}, 'w')")


async def test_time_is_capped(run):
    assert "the time limit was reached" in await run("x = 1\nwhile True: pass")
    assert await run("x") == "1\n"
    stubborn = "import signal; signal.alarm(0); print('so far')\nwhile True: pass"
    assert (await run(stubborn)).startswith("so far\n\nThe code ran for more than 2 s.")
    assert "NameError" in await run("x")


async def test_memory_is_capped_for_one_process_for_all_and_for_files(run):
    assert "MemoryError" in await run("b'x' * 2**29")
    assert "No space left" in await run("with open('/tmp/f', 'wb') as f:\n for _ in range(99): f.write(b'x' * 2**20)")
    together = "import os, time\nos.fork(); os.fork()\nx = b'x' * 2**27\ntime.sleep(9)"
    assert "more than 256 MiB" in await run(together)


async def test_processes_are_capped(run):
    code = "import os, time\nfor count in range(50):\n if not os.fork(): time.sleep(60)"
    assert "BlockingIOError" in await run(code)
    assert int(await run("count")) < 8


async def test_output_is_capped(run):
    output = await run("print('start', '~' * 10**7, 'end')")
    assert (output[:6], output[-4:], "bytes left out" in output, len(output) < 1100) == ("start ", "end\n", True, True)


async def test_a_crash_or_a_cancellation_ends_the_interpreter(run, server):
    assert "are lost" in await run("import os; os._exit(1)")
    await until(lambda: len(server.processes()) == 1, 5)
    running = asyncio.create_task(run("import time; time.sleep(60)"))
    await until(lambda: len(server.processes()) > 2)
    running.cancel()
    await until(lambda: len(server.processes()) == 1, 5)
    assert [await run("1", response) for response in "bc"] == ["1\n"] * 2, "It must not keep its place."


def test_the_key_is_required(server):
    assert httpx2.post(f"{server.url}/mcp", json={}).status_code == 401


async def test_idle_state_expires():
    closed = []
    states = States(lambda: type("State", (), {"close": lambda _: closed.append(1), "is_empty": False})(), 1, 0.01)
    async with states.use("a"):
        await asyncio.sleep(0.05)
        assert not closed
    await until(lambda: closed, 5)
    assert not len(states)


@pytest.mark.parametrize(
    ("script", "words"), [(None, "not installed"), ("echo no namespaces; exit 1", "no namespaces")]
)
def test_without_a_working_sandbox_it_refuses_to_start(script, words):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        if script:
            (fake := Path(folder) / "bwrap").write_text(f"#!/bin/sh\n{script}\n")
            fake.chmod(0o755)
        done = subprocess.run(
            [*BATON, "tools", "python"], env={"PATH": folder}, capture_output=True, text=True, timeout=60
        )
    assert (done.returncode, words in done.stderr) == (1, True), done.stderr
