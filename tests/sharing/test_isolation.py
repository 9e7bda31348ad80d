"""The rules by which one key's load waits behind itself. `make chaos` measures their effect."""

import asyncio
import threading
from collections import Counter
from contextlib import AsyncExitStack

import pytest

from deployments.contracts.errors import ContextOverflow
from deployments.contracts.prompt import Affinity
from deployments.contracts.request import Tool
from deployments.generate.fair_slots import FairSlots
from deployments.generate.grammar import probe
from deployments.model import hf_tokenizer
from deployments.postprocess.call_check import check_calls
from deployments.postprocess.parser.parts import ParsedCall
from deployments.runtime.lanes import Lanes, is_over_share
from serve_app.http import admission
from tests.support.local import until
from tests.support.models import QWEN, load, reference
from tests.support.scripted import scripted_model
from tests.support.server import ROOT
from tests.support.teams import shared_graph, using


async def test_keys_with_a_backlog_share_the_batch_by_weight():
    slots, served = FairSlots(32), Counter()

    async def work(name, weight):
        while True:
            async with slots.place(Affinity(owner=name, weight=weight), 0) as started:
                started()
                served[name] += 1
                for _ in range(20):
                    await asyncio.sleep(0)

    tasks = [asyncio.create_task(work(*key)) for key in [("red", 1)] * 100 + [("blue", 3)] * 100]
    await until(lambda: served.total() > 3000)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    assert served["blue"] / served["red"] == pytest.approx(3, rel=0.15)
    assert (slots.waiting, slots._running, slots._keys) == (0, 0, {})


async def test_a_thousand_choices_leave_room_for_another_key():
    graph = shared_graph(scripted_model(step_ms=5, max_num_seqs=16))
    flood = {"prompt": ["x"] * 8, "n": 128, "max_tokens": 5000}
    flooding = asyncio.create_task(graph.http.post("/v1/completions", json=flood, headers={"x-api-key": "red"}))
    await until(lambda: graph.engine.running() == 14)
    await using(graph, "blue").chat()
    assert (graph.generator.load().waiting, flooding.done()) == (1024 - 14, False)
    flooding.cancel()
    await until(lambda: not graph.engine.running() and not graph.generator.load().waiting)


async def test_each_choice_counts_against_the_keys_limit():
    graph = using(shared_graph(scripted_model(step_ms=5), key_limits={"red": 4}), "red")
    running = asyncio.create_task(graph.chat("x", n=6, max_tokens=60))
    await until(lambda: graph.engine.running() == 4 and graph.generator.load().waiting == 2)
    await graph.chat(status=429)
    assert len((await running)["choices"]) == 6
    await graph.chat()


async def test_no_key_takes_all_of_the_servers_requests():
    graph = using(shared_graph(scripted_model(step_ms=20), max_requests=16), "red")
    async with AsyncExitStack() as stack:
        for count in range(1, 13):
            stack.callback(asyncio.create_task(graph.chat("x")).cancel)
            await until(lambda count=count: graph.engine.running() == count)
        assert "its share" in (await graph.chat(status=429))["error"]["message"]
        await using(graph, "blue").chat()


def test_however_many_keys_crowd_in_the_next_finds_room():
    total = 0
    for _ in range(4):
        own = 0
        while not is_over_share(own, total, 2000):
            own, total = own + 1, total + 1
        assert own > 0
    assert total < 2000


async def test_slow_bodies_fill_only_their_own_keys_places(monkeypatch):
    monkeypatch.setattr(admission, "MAX_OTHER_POSTS", 2)
    graph, begun, rest = using(shared_graph(), "red"), [], asyncio.Event()

    async def slow():
        begun.append(True)
        await rest.wait()
        yield b'{"prompt": "x"}'

    waiting = asyncio.gather(*(graph.http.post("/tokenize", content=slow()) for _ in range(2)))
    await until(lambda: len(begun) == 2)
    refusal = await graph.http.post("/v1/messages/count_tokens", json={})
    assert (refusal.status_code, refusal.headers["connection"]) == (429, "close")
    await graph.chat()
    await using(graph, "blue").post("/tokenize", prompt="x")
    rest.set()
    assert [response.status_code for response in await waiting] == [200, 200]
    await using(graph, "red").post("/tokenize", prompt="x")


async def test_a_lane_stays_taken_until_its_thread_ends():
    lanes, loop, begun, may_end = Lanes(1), asyncio.get_running_loop(), [], threading.Event()
    first = loop.create_task(lanes.in_thread("red", lambda: begun.append("first") or may_end.wait(30)))
    await until(lambda: begun)
    first.cancel()
    second = loop.create_task(lanes.in_thread("red", begun.append, "second"))
    await lanes.in_thread("blue", begun.append, "other")
    assert begun == ["first", "other"]
    may_end.set()
    await second


@pytest.mark.parametrize(
    "schema",
    [
        {"patternProperties": {"^(a|aa)+$": {"type": "string"}}},
        {"patternProperties": {"^(a|aa)+$": True}, "additionalProperties": False},
        {"patternProperties": {"^(a+)+$": True}, "unevaluatedProperties": False},
        {"allOf": [{"$schema": "http://json-schema.org/draft-07/schema#", "propertyNames": {"pattern": "^(a|aa)+$"}}]},
        {"propertyNames": {"pattern": "((a{1000}){1000}){1000}"}},
        {
            "$ref": "#/$defs/0",
            "$defs": {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)} | {"60": {}},
        },
    ],
)
def test_a_check_that_would_run_for_ever_is_given_up(schema):
    call = ParsedCall("id", "f", ['{"' + "a" * 200 + '!": 1}'])
    assert [each.outcome for each in check_calls([call], [Tool("f", "", schema)], False)] == ["unchecked"]


def test_a_grammar_that_timed_out_is_not_tried_again(monkeypatch):
    attempts, own = [], probe.GrammarProbe()

    def time_out(*arguments):
        attempts.append(arguments)
        raise TimeoutError

    monkeypatch.setattr(probe._Child, "attempt", time_out)
    for remembered_s, count in ((3600, 1), (3600, 1), (0, 2)):
        monkeypatch.setattr(probe, "_TIMED_OUT_FOR_S", remembered_s)
        with pytest.raises(TimeoutError):
            own.fault("{}", None)
        assert len(attempts) == count


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/detokenize", {"tokens": [1] * (2**20 + 1)}, 400, "1048576"),
        ("/tokenize", {"x": [1] * 2_000_002}, 413, "commas"),
    ],
)
async def test_a_list_has_a_limit(path, body, status, words):
    assert words in (await using(shared_graph(), "red").post(path, status, **body))["error"]["message"]


@pytest.mark.parametrize("name", [None, QWEN])
def test_a_huge_text_has_the_same_tokens_in_pieces(monkeypatch, name):
    tokenizer = load(name and reference(name)).tokenizer
    text = (ROOT / "docs/architecture.md").read_text() + "潮\n汐  12345 678\n\nend<|im_end|> a" * 300
    whole = tokenizer.encode(text), tokenizer.encode_literal(text)
    monkeypatch.setattr(hf_tokenizer, "_PIECE_CHARACTERS", 1001)
    assert (tokenizer.encode(text), tokenizer.encode_literal(text)) == whole
    for limit, value, given in (("MAX_UNSPLIT_BYTES", 5000, "a" * 6000), ("MAX_TEXT_TOKENS", 2000, text)):
        monkeypatch.setattr(hf_tokenizer, limit, value)
        with pytest.raises(ContextOverflow):
            tokenizer.encode(given)
