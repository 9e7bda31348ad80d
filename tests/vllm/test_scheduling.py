"""One engine with two slots and tiny batches. The tests run in order."""

import asyncio
import threading
import time
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest
import pytest_asyncio
import xgrammar

from deployments.contracts.errors import EngineDead, InvalidRequest
from deployments.contracts.prompt import Prompt
from deployments.contracts.request import Constraints, Format
from deployments.generate.engines.base import EngineLoad
from deployments.generate.generator import Generator
from deployments.generate.grammar.builder import build_grammar
from tests.support.jobs import job, steps_of, tokens_of
from tests.support.local import until
from tests.support.models import load
from tests.support.vllm import IS_SIMULATED, RANDOM_WEIGHTS, engine_cores, simulated, started

pytestmark = [pytest.mark.vllm, pytest.mark.asyncio(loop_scope="module")]

STALL_S = 2
ARGS = {"max_num_seqs": 2, "max_num_batched_tokens": 2, "disable_log_stats": True} | simulated(kv_tokens=8192)
ENDLESS = 1900


@pytest.fixture(scope="module")
def model():
    return load(engine="vllm", engine_args=RANDOM_WEIGHTS | ARGS, stall_timeout_s=STALL_S)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine(model):
    async with started(model) as engine:
        yield engine


async def test_the_load_tells_running_from_waiting(engine):
    async with AsyncExitStack() as jobs:
        streams = [await jobs.enter_async_context(engine.run(job("Ebb", ENDLESS))) for _ in range(5)]
        await anext(streams[1])
        await until(lambda: engine.load().waiting == 3)
        assert engine.load().running == 2
        assert 0 < engine.load().kv_use < 0.5
    assert engine.load() == EngineLoad(0, 0, 0)


async def test_the_lowest_priority_goes_first(engine):
    order = []

    async def finish(priority):
        await tokens_of(engine, job("Flood", 3, priority=priority))
        order.append(priority)

    async with engine.run(job("Ebb", ENDLESS)):
        async with engine.run(job("Ebb", ENDLESS)) as steps:
            await anext(steps)
            waiting = asyncio.gather(*map(finish, [3, 1, 4, 2]))
            await until(lambda: engine.load().waiting == 4)
        await waiting
    assert order == [1, 2, 3, 4]


async def test_a_grammar_is_parsed_once_and_off_the_loop(engine, model, monkeypatch):
    threads, parse = [], xgrammar.Grammar.from_structural_tag
    monkeypatch.setattr(
        xgrammar.Grammar, "from_structural_tag", lambda tag: threads.append(threading.current_thread()) or parse(tag)
    )
    constraints = Constraints(format=Format("choice", ["neap"], "format"))
    grammar = build_grammar(model, Prompt(model="m", sequences=[], constraints=constraints, start="content"))
    for _ in range(2):
        assert (
            model.tokenizer.decode(await tokens_of(engine, job("Tide", stop=[2], grammar=grammar))) == "neap<|im_end|>"
        )
    assert [thread is threading.main_thread() for thread in threads] == [False]


@pytest.mark.parametrize(
    "wrong",
    [
        {"grammar": '{"format": 1}'},
        {"logit_bias": {10**6: 1}},
        {"logprobs": 500},
        *({"prompt": prompt} for prompt in ([10**6], [5] * 1500 + [10**6], [-1] + [5] * 1500, [5] * 2048)),
    ],
)
async def test_what_vllm_refuses_is_the_clients_fault(engine, wrong):
    with pytest.raises(InvalidRequest) as checked:
        await engine.check(job(**wrong))
    with pytest.raises(InvalidRequest) as refused:
        await steps_of(engine, job(**wrong))
    assert str(checked.value) == str(refused.value)
    assert engine.running() == 0


async def test_a_job_is_checked_without_the_engines_process(engine):
    [core] = engine_cores()
    core.suspend()
    try:
        for prompt in ("Ebb", [5] * 1500):
            await asyncio.wait_for(engine.check(job(prompt)), 30)
        with pytest.raises(InvalidRequest, match="data_parallel_rank 1"):
            await engine.check(replace(job(), rank=1))
    finally:
        core.resume()
    assert engine.running() == 0


async def test_the_capacity_is_the_cache_less_vllms_placeholder_block(engine):
    [capacity] = engine.capacities()
    assert (capacity.batch_tokens, capacity.host_tokens, engine.reload_seconds(0)) == (2, 0, 0)
    assert capacity.tokens == 8192 - engine._llm.vllm_config.cache_config.block_size or not IS_SIMULATED


async def test_a_prefix_that_the_engine_hashed_is_found_under_batons_hashes(engine, monkeypatch):
    async def cached(prompt):
        return (await steps_of(engine, job(prompt, 1, cache_salt="mine")))[0].cached_tokens

    history, hasher = list(range(100, 1253)), engine._hasher
    monkeypatch.setattr(engine, "_hasher", None)
    assert [await cached(history), await cached(history)] == [0, 1152]
    monkeypatch.undo()
    assert [await cached([*history, 5]), await cached([*history, 6])] == [1152, 1152]

    # The engine does use what it is given: with the history's hashes, it takes other tokens for cached.
    hashes = hasher.hashes
    monkeypatch.setattr(hasher, "hashes", lambda _, *keys: hashes(job(history).token_ids(), *keys))
    assert await cached(history[::-1]) == 1152


async def test_the_watchdog_takes_a_long_prefill_for_progress_and_a_frozen_engine_for_dead(engine, model):
    generator, sent = Generator(model, engine), []
    watching = asyncio.create_task(generator.watch())

    def generate(text, max_tokens):
        return generator.generate(Prompt(model="m", sequences=[job(text, max_tokens).sequence]), sent.append)

    begun = time.monotonic()
    await generate("wave " * 2000, 1)
    assert time.monotonic() - begun > 1.5 * STALL_S, "This prefill was too short to show anything."
    assert sent[-1].finish == "length"

    [core] = engine_cores()
    core.suspend()
    try:
        with pytest.raises(EngineDead):
            await generate("Ebb", 1)
    finally:
        core.resume()
    assert watching.done()


async def test_sigterm_to_the_engine_counts_as_its_death_so_that_replies_move(engine):
    async with engine.run(job("Ebb", ENDLESS)) as steps:
        await anext(steps)
        [core] = engine_cores()
        core.terminate()
        with pytest.raises(EngineDead):
            _ = [step async for step in steps]
