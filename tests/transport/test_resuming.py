"""Lost replicas and dead engines, without Ray. `tests/graph/test_chaos.py` kills real ones."""

import asyncio
import random
from contextlib import asynccontextmanager

import pytest

from deployments.contracts.errors import EngineDead
from deployments.contracts.steps import Step
from deployments.transport import connection, pool, resumable
from tests.support.local import LocalGraph, until
from tests.support.models import load
from tests.support.scripted import PORT, scripted_model, scripted_settings

TOOLS = [{"function": {"name": name, "parameters": PORT}} for name in ("get_tide", "apply_patch")]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(resumable, "FIRST_WAIT_S", 0.001)
    monkeypatch.setattr(pool, "RECONNECT_S", 0.001)


def model(**settings):
    return load(**scripted_settings(step_ms=1), **settings)


@pytest.mark.parametrize("fields", [{}, {"n": 3, "logprobs": True}, {"n": 2, "stop": "verse 50"}, {"max_tokens": 400}])
async def test_a_reply_is_the_same_whatever_is_lost(fields):
    graph, chance = LocalGraph(scripted_model(step_ms=1)), random.Random(0)
    ask = {"tools": TOOLS, "return_token_ids": True, **fields}
    calm = await graph.chat("Sing.", **ask)
    asking = asyncio.create_task(graph.chat("Sing.", **ask))
    for fault in [graph.replace_engine, lambda: graph.cut("Generate"), lambda: graph.cut("Postprocess")] * 3:
        generator = graph.generator
        goal = generator._steps + chance.randrange(8, 30)
        await until(lambda generator=generator, goal=goal: generator._steps >= goal)
        assert not asking.done()
        fault()
    disturbed = await asking
    assert (disturbed["choices"], disturbed["usage"]) == (calm["choices"], calm["usage"])
    await until(lambda: not graph.engine.running())


@pytest.mark.parametrize(("method", "attempts"), [("_play", 4), ("run", 7)])
async def test_a_request_that_kills_engines_is_stopped(method, attempts):
    graph, runs = LocalGraph(scripted_model()), []

    async def die(job):
        runs.append(job)
        raise EngineDead("It died.")
        yield

    setattr(graph.engine, method, die if method == "_play" else asynccontextmanager(die))
    response = await graph.http.post("/v1/chat/completions", json={"prompt": "hello"})
    assert (response.status_code, response.headers["x-should-retry"]) == (500, "false")
    assert len(runs) == attempts


async def test_the_wait_for_a_replacement_is_bounded():
    graph = LocalGraph(model(resume_timeout_s=0.2))
    asking = asyncio.create_task(graph.chat("x", stream=True))
    await until(lambda: graph.generator._steps > 3)
    graph.engine.close()
    assert "within 0.2 s" in (await asking)[-1]["error"]["message"]


async def test_an_engine_without_progress_counts_as_dead():
    graph = LocalGraph(model(stall_timeout_s=0.1))
    stalled, watching = graph.generator, asyncio.create_task(graph.generator.watch())
    await graph.chat("Sing.")
    await asyncio.sleep(0.3)
    assert not watching.done(), "Neither a working engine nor an idle one is stalled."

    async def hang(job):
        yield Step(0, graph.model.tokenizer.encode("<think>"))
        await asyncio.Event().wait()

    graph.engine._play = hang
    asking = asyncio.create_task(graph.chat())
    await watching
    with pytest.raises(EngineDead):
        stalled.check_health()
    graph.replace_engine()
    assert (await asking)["choices"][0]["message"]["content"] == "Ahoy, 🌊 sailor."


async def test_a_silent_replica_is_left_and_a_slow_one_is_not(monkeypatch):
    monkeypatch.setattr(connection, "HEARTBEAT_S", 0.01)
    graph = LocalGraph(scripted_model(step_ms=200))
    generate = graph.stages["Generate"]
    await graph.chat(max_tokens=2)
    assert len(generate.calls) == 1
    asking = asyncio.create_task(graph.chat(max_tokens=3))
    await until(lambda: graph.generator._steps == 3)
    generate.wires[-1].is_frozen = True
    assert ((await asking)["usage"]["completion_tokens"], len(generate.calls)) == (3, 3)
