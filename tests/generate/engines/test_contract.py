"""What every engine must do. The vLLM rows run with `make test-vllm`."""

import asyncio
import math
import re

import pytest
import pytest_asyncio

from deployments.contracts.errors import Unavailable
from deployments.contracts.prompt import Prompt
from deployments.contracts.request import Constraints, Format
from deployments.generate.grammar.builder import build_grammar
from deployments.generate.grammar.matcher import MatcherFactory
from deployments.generate.grammar_resume import resume_with_grammar
from tests.support.jobs import STORY, job, steps_of, tokens_of
from tests.support.local import until
from tests.support.models import SMOL, load
from tests.support.vllm import EXACT, engine_cores, started

pytestmark = pytest.mark.asyncio(loop_scope="module")

REPLAY_SLOTS = 4
ARGS = {"replay": {"step_ms": 2, "max_num_seqs": REPLAY_SLOTS}, "transformers": {}, "vllm": EXACT}
END = 2


@pytest.fixture(scope="module", params=["replay", "transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
def name(request):
    return request.param


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine(name):
    async with started(load(SMOL, name, engine_args=ARGS[name])) as engine:
        yield engine


@pytest.fixture
def sampler(name, engine):
    if name == "replay":
        pytest.skip("the replay engine draws no tokens")
    return engine


async def test_the_limit_ends_the_reply(engine):
    steps = await steps_of(engine, job(max_tokens=5, choice=3))
    assert sum(len(step.token_ids) for step in steps) == 5
    assert [step.finish for step in steps] == [None] * (len(steps) - 1) + ["length"]
    assert {step.choice for step in steps} == {3}
    assert all(step.scores is None and step.prompt_scores is None for step in steps)


@pytest.mark.parametrize("max_tokens", [4, 8])
async def test_a_stop_token_is_the_last_token(engine, max_tokens):
    free = await tokens_of(engine, job())
    steps = await steps_of(engine, job(stop=[free[3]], max_tokens=max_tokens))
    assert [token for step in steps for token in step.token_ids] == free[: free.index(free[3]) + 1]
    assert steps[-1].finish == "stop"


async def test_min_tokens_holds_a_stop_token_back(engine):
    [first] = await tokens_of(engine, job(max_tokens=1))
    tokens = await tokens_of(engine, job(stop=[first], min_tokens=3))
    assert len(tokens) > 3
    assert first not in tokens[:3]


async def test_a_resumed_sequence_goes_on_where_it_was(engine):
    whole = await tokens_of(engine, job())
    assert await tokens_of(engine, job(generated=whole[:3])) == whole[3:]


async def test_a_reply_is_resumed_under_its_grammar_by_checking_each_token(sampler):
    schema = {
        "type": "object",
        "properties": {"sea": {"type": "string", "maxLength": 12}, "wind": {"enum": ["north", "west"]}},
        "required": ["sea", "wind"],
    }
    prompt = Prompt(
        model="m",
        sequences=[],
        constraints=Constraints(format=Format("json_schema", schema, "format")),
        start="content",
    )
    grammar, grammars = build_grammar(load(), prompt), MatcherFactory(load())
    whole = await tokens_of(sampler, job(max_tokens=80, stop=[END], grammar=grammar))
    assert whole[-1] == END
    for cut in (1, len(whole) // 2, len(whole) - 1):
        rest = job(max_tokens=80, stop=[END], grammar=grammar, generated=whole[:cut])
        async with resume_with_grammar(sampler, rest, grammars.matcher(grammar, rest)) as steps:
            assert [token async for step in steps for token in step.token_ids] == whole[cut:]


async def test_a_frequency_penalty_can_be_carried_over_as_a_bias(sampler):
    whole = await tokens_of(sampler, job("ho ho ho ho", 12, frequency_penalty=0.4))
    rest = job("ho ho ho ho", 12, frequency_penalty=0.4, generated=whole[:6])
    as_prompt = rest.sequence.prompt_ids + whole[:6]
    assert (
        await tokens_of(sampler, job(as_prompt, 6, frequency_penalty=0.4, logit_bias=rest.bias_with_past_penalties()))
        == whole[6:]
    )
    assert await tokens_of(sampler, job(as_prompt, 6, frequency_penalty=0.4)) != whole[6:]


async def test_jobs_that_join_and_leave_do_not_disturb_each_other(engine):
    jobs = [job(max_tokens=14), job("The tide", 3), job("One, two, three, " * 40, 6), job("def add(a, b):", 9)]
    alone = [await tokens_of(engine, work) for work in jobs]
    async with engine.run(jobs[0]) as steps:
        first = list((await anext(steps)).token_ids)
        others = await asyncio.gather(*(tokens_of(engine, work) for work in jobs[1:]))
        first += [token async for step in steps for token in step.token_ids]
    assert [first, *others] == alone


async def test_a_short_job_does_not_wait_for_a_long_one(engine):
    async def read_all(steps):
        return [step async for step in steps]

    async with engine.run(job(max_tokens=1900)) as steps:
        await anext(steps)
        long = asyncio.create_task(read_all(steps))  # On the replay engine, a job advances only while it is read.
        await tokens_of(engine, job(max_tokens=2))
        assert not long.done()
        await until(lambda: engine.running() == 1)
        long.cancel()
        await asyncio.wait([long])


@pytest.mark.parametrize("steps_read", [0, 1])
async def test_leaving_frees_the_slot(engine, steps_read):
    await until(lambda: engine.running() == 0)
    left = []  # The references keep the garbage collector from freeing a slot that the engine forgot.
    for _ in range(REPLAY_SLOTS):
        async with engine.run(job(max_tokens=1900)) as steps:
            left.append(steps)
            for _ in range(steps_read):
                await anext(steps)
    await asyncio.wait_for(tokens_of(engine, job(max_tokens=2)), 60)
    await until(lambda: engine.running() == 0, seconds=1)


async def test_the_loop_runs_while_the_engine_works(engine):
    work = asyncio.create_task(tokens_of(engine, job("wave " * 300, 4)))
    turns = 0
    while not work.done():
        turns += 1
        await asyncio.sleep(0)
    assert len(work.result()) == 4
    assert turns > 50


async def test_scores(engine):
    work = job(max_tokens=3, logprobs=2, score_prompt=True)
    steps = await steps_of(engine, work)
    assert len(steps[0].prompt_scores) == len(work.sequence.prompt_ids) - 1
    assert all(step.prompt_scores is None for step in steps[1:])
    for step in steps:
        for token, score in zip(step.token_ids, step.scores, strict=True):
            assert score.top[0] == (token, score.logprob)
            assert len(score.top) <= 2
            assert 0 < sum(math.exp(logprob) for _, logprob in score.top) <= 1.0001
    assert (await steps_of(engine, job(max_tokens=1, logprobs=0)))[0].scores[0].top == []


async def test_a_prompt_scores_as_it_would_be_generated(sampler):
    steps = await steps_of(sampler, job(max_tokens=3, logprobs=0))
    prompt = job().sequence.prompt_ids + [token for step in steps for token in step.token_ids]
    [scored] = await steps_of(sampler, job(prompt, 1, logprobs=0, score_prompt=True))
    generated = [score.logprob for step in steps for score in step.scores]
    assert [score.logprob for score in scored.prompt_scores[-3:]] == pytest.approx(generated, abs=0.02)


async def test_the_engine_adds_no_stop_token_of_its_own(sampler):
    assert await tokens_of(sampler, job(max_tokens=3, logit_bias={END: 100})) == [END] * 3


async def test_allowed_token_ids(sampler):
    assert set(await tokens_of(sampler, job(temperature=1, allowed_token_ids=[500, 501]))) <= {500, 501}


async def test_a_seed_decides_the_draw(sampler):
    draws = [await tokens_of(sampler, job(temperature=1.5, seed=seed)) for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
async def test_the_narrowest_filter_is_greedy(sampler, narrow):
    assert await tokens_of(sampler, job(temperature=2, seed=1, **narrow)) == await tokens_of(sampler, job())


@pytest.mark.parametrize(
    "penalty", [{"frequency_penalty": 2.0}, {"presence_penalty": 2.0}, {"repetition_penalty": 2.0}]
)
async def test_a_penalty_reduces_repetition(sampler, penalty):
    prompt = "The sea is the sea, and the"
    free, penalised = [await tokens_of(sampler, job(prompt, 16, **settings)) for settings in ({}, penalty)]
    assert len(set(penalised)) > len(set(free))


def grammar(start="content", **constraints):
    prompt = Prompt(model="m", sequences=[], constraints=Constraints(**constraints), start=start)
    return build_grammar(load(family="qwen3"), prompt)


@pytest.mark.parametrize("seed", [1, 2])
async def test_a_grammar_holds_and_ends_on_a_stop_token(sampler, seed):
    digits = grammar(format=Format("regex", "[0-9]{3}-[a-c]{2}", "format"))
    held, free = await asyncio.gather(
        tokens_of(sampler, job(temperature=2, seed=seed, stop=[END], grammar=digits, max_tokens=12)),
        tokens_of(sampler, job()),
    )
    assert re.fullmatch(r"[0-9]{3}-[a-c]{2}<\|im_end\|>", load().tokenizer.decode(held))
    assert free == await tokens_of(sampler, job())


async def test_a_reasoning_budget_closes_the_reasoning(sampler):
    tokens = await tokens_of(sampler, job(grammar=grammar("reasoning", reasoning_budget=3), max_tokens=14))
    assert load().tokenizer.decode(tokens[3:]).startswith("</think>")


async def test_a_known_prefix_is_reused_under_the_same_salt(sampler):
    prompt = STORY + "Once upon a time " * 70
    runs = [await steps_of(sampler, job(prompt, 1, cache_salt=salt)) for salt in ("a", "a", "b")]
    assert [steps[0].cached_tokens >= 128 for steps in runs] == [False, True, False]
    assert runs[0][0].token_ids == runs[1][0].token_ids


async def test_a_dead_engine_fails_its_jobs_and_its_health_check(name, engine):
    """This ends the engine, so it stays last."""
    engine.check_health()
    async with engine.run(job(max_tokens=1900)) as steps:
        await anext(steps)
        if name == "vllm":
            [core] = engine_cores()
            core.kill()
        else:
            engine.close()
        with pytest.raises(Unavailable):
            _ = [step async for step in steps]
    with pytest.raises(Unavailable):
        engine.check_health()
    with pytest.raises(Unavailable):
        await tokens_of(engine, job())
