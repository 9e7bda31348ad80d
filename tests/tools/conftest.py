from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from serve_app.runs import manager
from tests.support.harbour import harbour, serving
from tests.support.local import LocalGraph
from tests.support.models import load, write_script
from tests.support.scripted import TEMPLATE, call

SCRIPT = {
    "Brest?": "<think>Ask.</think>" + call("harbour__tide", port="Brest"),
    "11:40": call("harbour__tide", port="Cork"),
    "12:10": "Both are known.",
    "Both?": "Looking." + call("harbour__tide", port="Brest") + call("harbour__tide", port="Cork"),
    "Mixed?": call("harbour__tide", port="Cork") + call("ring"),
    "Atlantis?": call("harbour__tide", port="Atlantis"),
    "Broken?": '<tool_call>{"name": "harbour__tide", "arguments": {"port": Cork}}</tool_call>',
    "Dover?": call("harbour__sink") + call("harbour__tide", port="Cork"),
    "Meet.": call("harbour__meet") * 2,
    "Drift.": call("harbour__drift"),
    "Tide, then drift.": call("harbour__tide", port="Brest") + call("harbour__drift"),
    "Sink.": call("harbour__sink"),
    "Spill.": call("harbour__flood", size=100_000),
    "Spill all.": call("harbour__flood", size=100_000) * 6,
    "Deluge.": call("harbour__flood", size=20_000_000),
    **dict.fromkeys(("We met.", "ebb", "Error", "error", "declined", "No more calls"), "Noted."),
}


@pytest.fixture(scope="session")
def _harbour():
    log, headers = [], []
    server = harbour(log)
    app = server.streamable_http_app()

    async def guarded(scope, receive, send):
        headers.append(dict(scope.get("headers", ())))
        is_busy = headers[-1].get(b"mcp-name") == b"sink"  # It would end this process.
        if headers[-1].get(b"authorization") != b"Bearer expired" and not is_busy:
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": 429 if is_busy else 401, "headers": []})
        return await send({"type": "http.response.body"})

    with serving(guarded) as url, serving(harbour(log).sse_app()) as sse_url:
        yield SimpleNamespace(url=f"{url}/mcp", sse_url=f"{sse_url}/sse", log=log, headers=headers)


@pytest.fixture
def mcp(_harbour):
    _harbour.log.clear()
    _harbour.headers.clear()
    return _harbour


@pytest.fixture(scope="session")
def script(tmp_path_factory):
    lines = [{"when": when, "output": output} for when, output in SCRIPT.items()]
    return write_script(tmp_path_factory.mktemp("script") / "script.jsonl", lines)


@pytest.fixture
async def replica(sqlite, script, mcp, monkeypatch):
    """Starts one more Ingress on the store."""
    monkeypatch.setattr(manager, "SWEEP_S", 0.05)
    async with AsyncExitStack() as stack:

        async def start(model=None, server=None, window=32768, **settings):
            engine_args = {"script": script, "max_model_len": window}
            model = model or load(family="qwen3", chat_template=TEMPLATE, engine_args=engine_args)
            settings.setdefault("mcp_servers", {"harbour": server or {"url": mcp.url}})
            return await stack.enter_async_context(LocalGraph(model, store=sqlite, **settings))

        yield start


@pytest.fixture
async def graph(replica):
    return await replica()
