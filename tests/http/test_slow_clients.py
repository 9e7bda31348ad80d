"""Clients that send or read too slowly."""

import asyncio

from deployments.generate.grammar import probe as probe
from serve_app.http import active_requests, body
from tests.support.local import LocalGraph, until
from tests.support.scripted import scripted_model


async def test_bodies_are_bounded_in_time_and_together(monkeypatch):
    monkeypatch.setattr(body, "BODY_TIMEOUT_S", 0.3)
    monkeypatch.setattr(body, "MAX_ARRIVING_BYTES", 2**20)
    graph = LocalGraph(scripted_model())

    async def drip():
        yield b" " * 700_000
        while True:
            await asyncio.sleep(0.01)
            yield b" "

    replies = await asyncio.gather(*(graph.http.post("/tokenize", content=drip()) for _ in range(2)))
    assert (sorted(reply.status_code for reply in replies), body._arriving.total()) == ([408, 503], 0)
    declared = await graph.http.post("/tokenize", content=drip(), headers={"content-length": str(2**40)})
    assert declared.status_code == 413


async def test_a_client_that_stops_reading_is_dropped(monkeypatch):
    monkeypatch.setattr(active_requests, "BLOCKED_S", 0.05)

    async def receive():
        return {"type": "http.request", "body": b'{"prompt": "x", "stream": true}'}

    async with LocalGraph(scripted_model(step_ms=5)) as graph:
        scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "headers": []}
        blocked = asyncio.create_task(graph.app(scope, receive, lambda _: asyncio.Event().wait()))
        assert (await graph.chat("x", max_tokens=60, stream=True))[-1]["choices"][0]["finish_reason"] == "length"
        await until(lambda: blocked.cancelled() and not graph.engine.running(), 5)
