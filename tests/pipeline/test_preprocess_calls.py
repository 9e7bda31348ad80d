"""Ingress's calls to Preprocess."""

import asyncio
import threading

import pytest

from deployments.contracts.calls import SMALL_CALL_BYTES
from deployments.contracts.errors import ContextOverflow, Unavailable
from deployments.contracts.request import Conversation, Message, Request
from deployments.preprocess.preprocessor import Preprocessor
from deployments.preprocess.stage import PreprocessStage
from deployments.transport import pool
from tests.support.local import LocalGraph, until
from tests.support.models import load


@pytest.fixture
def graph():
    return LocalGraph(load())


def prepare(graph, text):
    return asyncio.create_task(graph.pipeline.prepare(Request(model="m", inputs=[text])))


@pytest.mark.parametrize("slow", ["word " * 20_000, "slow"], ids=["large", "small"])
async def test_a_slow_call_runs_in_a_thread_and_holds_up_no_other(graph, monkeypatch, slow):
    quick_is_done, original = threading.Event(), Preprocessor.prepare

    def held_back(self, request):
        if request.inputs == [slow]:
            if threading.current_thread() is threading.main_thread():
                assert len(slow) < SMALL_CALL_BYTES
                raise TimeoutError  # As its deadline does.
            assert quick_is_done.wait(10)
            raise ContextOverflow("It is too long.")
        return original(self, request)

    monkeypatch.setattr(Preprocessor, "prepare", held_back)
    first = prepare(graph, slow)
    assert (await prepare(graph, "word")).sequences
    quick_is_done.set()
    with pytest.raises(ContextOverflow):
        await first


async def test_a_result_does_not_wait_for_the_calls_that_arrived_with_it(graph, monkeypatch):
    started, original = [], Preprocessor.prepare
    monkeypatch.setattr(Preprocessor, "prepare", lambda *arguments: started.append(1) or original(*arguments))
    first, *others = [prepare(graph, "word") for _ in range(30)]
    await first
    assert len(started) < 10
    await asyncio.gather(*others)


async def test_large_calls_of_a_conversation_keep_to_one_replica_and_small_ones_spread(graph):
    servers = [PreprocessStage([graph.model.spec], lambda _: graph.model).server for _ in range(2)]
    graph.stages["Preprocess"].set_replicas(*servers)
    graph.pipeline.connect()
    await until(lambda: len(graph.pipeline._preprocess.pool._usable) == 2)
    for text, used in (("b " * SMALL_CALL_BYTES, 1), ("b", 2)):
        conversation = Conversation(messages=[Message("user", text)])
        await asyncio.gather(*(graph.pipeline.tokenize("m", conversation, False, False) for _ in range(4)))
        assert sum(server.slots.take_mean() > 0 for server in servers) == used


@pytest.mark.parametrize("losses", [2, 3])
async def test_a_lost_call_is_made_three_times_in_all(graph, monkeypatch, losses):
    monkeypatch.setattr(pool, "RECONNECT_S", 0.001)
    calls, original = graph.stages["Preprocess"].calls, Preprocessor.prepare

    def lossy(*arguments):
        if len(calls) <= losses:
            graph.cut("Preprocess")
        return original(*arguments)

    monkeypatch.setattr(Preprocessor, "prepare", lossy)
    [result] = await asyncio.gather(prepare(graph, "word"), return_exceptions=True)
    assert (len(calls), isinstance(result, Unavailable)) == (3, losses == 3)


async def test_a_default_token_limit_may_be_written_as_a_float():
    graph = LocalGraph(load(engine_args={"override_generation_config": {"max_new_tokens": 8.0}}))
    assert (await graph.chat())["usage"]["completion_tokens"] == 8
