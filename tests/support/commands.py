import asyncio

import httpx2
import pytest

from serve_app.cli import main


@pytest.fixture
async def baton(monkeypatch, capsys):
    """Runs a command against a graph in this process. Gives its exit status and all that it printed."""
    loop = asyncio.get_running_loop()

    async def run(graph, *arguments):
        def request(method, url, timeout, **options):
            return asyncio.run_coroutine_threadsafe(graph.http.request(method, url, **options), loop).result(timeout)

        monkeypatch.setattr(httpx2, "request", request)
        return await asyncio.to_thread(main, list(map(str, arguments))), "".join(capsys.readouterr())

    return run
