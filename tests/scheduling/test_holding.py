"""Holding as clients and operators see it, through all four stages and the real SDKs."""

import asyncio
import json
import logging
import time
from contextlib import AsyncExitStack

import httpx2
import openai
import pytest

from deployments.generate import gate
from serve_app.api.responses import streams
from serve_app.http import replies
from serve_app.recording import destination
from serve_app.runs import run
from tests.support.harbour import harbour, serving
from tests.support.local import LocalGraph, until
from tests.support.metrics import total
from tests.support.models import load, write_script
from tests.support.scripted import TEMPLATE, call
from tests.support.stores import settled

MAX_HOLD_S = 2
CACHE_TOKENS = 12_000
"""Two histories fit, and a third does not."""
KEYS = ["a=one", "b=two"]


def history(name, question="hello"):
    return f"{name}{' tide' * 4000} {question}"


def turns(name):
    return [{"role": "user", "content": history(name)}]


class FullGraph(LocalGraph):
    """Its gate's clock stands still unless a test moves it, so no hold ends by itself."""

    def __init__(self, model, **settings):
        super().__init__(model, keys=KEYS, **settings)
        self.now, self.residents, self.sent = 1.0, [], []
        headers, transport = {"x-api-key": "one"}, httpx2.ASGITransport(self._tapped)
        self.http = httpx2.AsyncClient(transport=transport, base_url="http://baton", headers=headers)

    async def _tapped(self, scope, receive, send):
        """The transport returns a stream only at its end, so `sent` shows what has left the server before."""
        self.sent.append(messages := [])

        async def tap(message):
            messages.append(message)
            await send(message)

        await self.app(scope, receive, tap)

    def demand(self):
        return self.generator.gate.demand()

    async def fill(self):
        """Two agents take the places, with replies that do not end."""
        for count, name in enumerate(("Ada", "Bo"), start=1):
            self.residents.append(asyncio.create_task(self.chat(history(name, ""), max_tokens=9000)))
            await until(lambda count=count: self.engine.running() == count)
        await until(lambda: all(turn.generated for turn in self.generator.gate.schedulers[0].cache.running))

    async def hold(self, asking, calls=1):
        before, task = self.demand().held, asyncio.ensure_future(asking)
        await until(lambda: self.demand().held == before + calls or task.done())
        assert not task.done(), task.result()
        return task

    async def leave(self):
        for resident in self.residents:
            resident.cancel()
        await asyncio.gather(*self.residents, return_exceptions=True)


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    lines = {"hello": "Ahoy.", "Flood?": call("harbour__flood", size=9600), "ebb": "It is over."}
    path = tmp_path_factory.mktemp("script") / "script.jsonl"
    return write_script(path, [{"when": when, "output": output} for when, output in lines.items()])


@pytest.fixture
async def start(script, sqlite, monkeypatch):
    async with AsyncExitStack() as stack:

        async def start(name="m", max_waiting=512, **settings):
            args = {"script": script, "max_cached_tokens": CACHE_TOKENS, "step_ms": 20, "max_model_len": 16384}
            options = {"max_hold_s": MAX_HOLD_S, "max_waiting": max_waiting, "constrain_tools": False}
            model = load(name=name, family="qwen3", chat_template=TEMPLATE, engine_args=args, **options)
            graph = await stack.enter_async_context(FullGraph(model, store=sqlite, **settings))
            monkeypatch.setattr(gate, "monotonic", lambda: graph.now)
            stack.push_async_callback(graph.leave)
            await graph.fill()
            return graph

        yield start


@pytest.fixture
async def graph(start):
    return await start()


@pytest.fixture
def lines(caplog, monkeypatch):
    monkeypatch.setattr(destination, "logger", logging.getLogger(__name__))
    caplog.set_level(logging.INFO, __name__)
    return lambda: [json.loads(record.args[0]) for record in caplog.records if record.name == __name__]


@pytest.fixture
def frequent_keep_alives(monkeypatch):
    for module in (replies, run, streams):
        monkeypatch.setattr(module, "KEEP_ALIVE_S", 0.02)


async def chat(graph):
    stream = await graph.openai("one").chat.completions.create(model="m", messages=turns("Cy"), stream=True)
    return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])


async def completion(graph):
    # The SDK's strict mode demands a `finish_reason` in every chunk of this API.
    client = openai.AsyncOpenAI(base_url="http://baton/v1", api_key="one", http_client=graph.http, max_retries=0)
    stream = await client.completions.create(model="m", prompt=history("Cy"), stream=True)
    return "".join([chunk.choices[0].text async for chunk in stream])


async def message(graph):
    async with graph.anthropic("one").messages.stream(model="m", messages=turns("Cy"), max_tokens=50) as stream:
        return await stream.get_final_text()


async def response(graph, **fields):
    stream = await graph.openai("one").responses.create(model="m", input=history("Cy"), stream=True, **fields)
    return [event async for event in stream][-1].response.output_text


STREAMS = {
    "chat": chat,
    "completions": completion,
    "messages": message,
    "stored response": response,
    "unstored response": lambda graph: response(graph, store=False),
    "background response": lambda graph: response(graph, background=True),
}


@pytest.mark.parametrize("api", STREAMS)
@pytest.mark.usefixtures("frequent_keep_alives")
async def test_a_held_stream_has_its_headers_and_keep_alives_and_then_completes(graph, api):
    asking = await graph.hold(STREAMS[api](graph))
    await until(lambda: len(graph.sent[-1]) > 5)
    assert (graph.sent[-1][0]["status"], graph.demand().held, graph.engine.running()) == (200, 1, 2)
    await graph.leave()
    assert await asking == "Ahoy."


@pytest.mark.usefixtures("frequent_keep_alives")
async def test_a_later_round_of_a_tool_loop_is_held_with_keep_alives(start):
    with serving(harbour([]).streamable_http_app()) as url:
        graph = await start(mcp_servers={"harbour": {"url": f"{url}/mcp"}})
        tool = {"type": "mcp", "server_label": "harbour", "allowed_tools": ["flood"], "require_approval": "never"}
        asking = await graph.hold(graph.respond("Flood?", tools=[tool], stream=True))
        count = len(graph.sent[-1])
        await until(lambda: len(graph.sent[-1]) > count + 3)
        await graph.leave()
        output = (await asking)[-1]["response"]["output"]
    assert (output[-2]["type"], output[-1]["content"][0]["text"]) == ("mcp_call", "It is over.")
    assert [prompt.affinity.owner for prompt in graph.prompts[-2:]] == ["a", "a"]


async def test_a_held_request_no_longer_waits_for_a_replica(graph):
    graph.pipeline.max_queued = 1
    first = await graph.hold(chat(graph))
    await until(lambda: graph.sent[-1])
    second = await graph.hold(graph.chat(history("Di")))
    await graph.leave()
    assert (await first, (await second)["choices"][0]["message"]["content"]) == ("Ahoy.", "Ahoy.")


async def test_a_hold_ends_at_its_bound_although_no_place_is_free(graph):
    asking = await graph.hold(chat(graph))
    graph.now += MAX_HOLD_S
    assert await asking == "Ahoy."
    assert not any(resident.done() for resident in graph.residents)


@pytest.mark.parametrize("stream", [True, False])
async def test_cancelling_frees_the_entry_and_logs_the_wait(graph, stream, lines):
    before = graph.demand()
    asking = await graph.hold(graph.chat(history("Cy"), stream=stream))
    await graph.chat(max_tokens=1)
    asking.cancel()
    await until(lambda: not graph.demand().held)
    assert (graph.demand().resident, graph.engine.running()) == (before.resident, 2)
    assert (lines()[-1]["status"], {"held", "prefill"} & lines()[-1]["stage_ms"].keys()) == (499, {"held"})


async def test_a_held_background_response_can_be_cancelled(graph):
    queued = await graph.respond(history("Cy"), background=True)
    await until(lambda: graph.demand().held)
    await graph.openai("one").responses.cancel(queued["id"])
    await until(lambda: not graph.demand().held)
    assert (await settled(graph, queued["id"]))["status"] == "cancelled"


async def test_a_short_request_passes_held_ones_even_when_no_more_can_be_held(start):
    graph = await start(max_waiting=2)
    held = [await graph.hold(graph.chat(history(name))) for name in ("Cy", "Di")]
    with pytest.raises(openai.InternalServerError, match="2 requests wait for its KV cache"):
        await graph.openai("one").chat.completions.create(model="m", messages=turns("Eve"), stream=True)
    reply = await graph.chat(return_timings=True)
    assert (reply["choices"][0]["message"]["content"], "held" in reply["timings"]) == ("Ahoy.", False)
    assert graph.demand().held == 2
    await graph.leave()
    await asyncio.gather(*held)


async def test_a_second_key_gets_a_place_before_the_first_gets_another(graph):
    first = await graph.hold(graph.chat(history("Cy")))
    graph.now += 0.01
    client = graph.openai("two").with_options(default_headers={"x-api-key": "two"})
    second = await graph.hold(client.chat.completions.create(model="m", messages=turns("Di")))
    graph.residents[0].cancel()
    assert (await second).choices[0].message.content == "Ahoy."
    assert not first.done()
    await graph.leave()
    await first


@pytest.mark.parametrize(("stop", "calls"), [(None, 1), ("never", 3)])
async def test_the_choices_of_a_request_are_admitted_together(graph, stop, calls):
    asking = await graph.hold(graph.chat(history("Cy"), n=3, stop=stop, return_timings=True), calls)
    assert graph.demand().working_set < 4 * 4000
    graph.residents[0].cancel()
    await until(lambda: graph.engine.running() == 1)
    graph.now += MAX_HOLD_S / 4
    await until(lambda: graph.demand().held < calls)
    assert not graph.demand().held
    reply = await asking
    assert [choice["message"]["content"] for choice in reply["choices"]] == ["Ahoy."] * 3
    assert "held" in reply["timings"]


@pytest.mark.parametrize("stage", ["Generate", "Postprocess"])
async def test_a_held_request_survives_a_lost_replica_and_keeps_its_bound(graph, stage, monkeypatch):
    monkeypatch.setattr("random.uniform", lambda low, high: 1)  # The calls are then made again in their order.
    asking = await graph.hold(chat(graph))
    began, calls = time.monotonic(), graph.stages["Generate"].calls
    await graph.chat(max_tokens=1)
    count, waited_s = len(calls), time.monotonic() - began
    if stage == "Generate":
        graph.replace_engine()
    graph.cut(stage)
    await until(lambda: len(calls) == count + 3 and (graph.engine.running(), graph.demand().held) == (2, 1))
    graph.now += MAX_HOLD_S - waited_s
    assert await asking == "Ahoy."


async def test_the_log_the_timings_and_the_metrics_show_a_hold(start, lines):
    graph = await start("observed")
    asking = await graph.hold(graph.chat(first := history("Cy"), return_timings=True))
    await graph.chat(max_tokens=2)
    graph.now += 0.01
    await graph.leave()
    assert (await asking)["timings"]["held"] == 10
    messages = [("user", first), ("assistant", "Ahoy."), ("user", "hello")]
    await graph.chat(None, messages=[{"role": role, "content": text} for role, text in messages])
    held, following = lines()[-2:]
    assert (held["stage_ms"]["held"], "shared_tokens" in held) == (10, False)
    assert (following["conversation"], "held" in following["stage_ms"]) == (held["conversation"], False)
    assert held["prompt_tokens"] - 32 < following["shared_tokens"] <= held["prompt_tokens"]
    text = (await graph.http.get("/metrics")).text
    assert total(text, "baton_stage_seconds_count", model="observed", stage="held") == 1
    assert total(text, "baton_overdue_holds_total", model="observed") == 0
