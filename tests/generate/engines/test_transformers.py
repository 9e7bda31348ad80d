"""The Transformers engine's parts, on tiny models with random weights."""

from collections import Counter

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from deployments.generate.engines.transformers.kv_cache import KeyValues, PrefixCache
from deployments.generate.engines.transformers.runners import PackedRunner, SerialRunner, choose_runner
from deployments.generate.engines.transformers.sampler import Sampler
from deployments.generate.engines.transformers.scheduler import ScheduledSequence, Scheduler
from tests.support.jobs import job

SHAPE = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 48}
ARCHITECTURES = {
    "llama": (PackedRunner, HEADS),
    "qwen3": (PackedRunner, HEADS),
    "mistral": (PackedRunner, HEADS | {"sliding_window": 5}),
    "gemma3_text": (
        PackedRunner,
        HEADS | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "gpt2": (PackedRunner, {"n_head": 4}),
    "gemma2": (SerialRunner, HEADS),
    "lfm2": (SerialRunner, HEADS | {"layer_types": ["conv", "full_attention"]}),
}


def tiny(kind):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SHAPE | ARCHITECTURES[kind][1])).eval()


def drain(scheduler):
    results = []
    with torch.inference_mode():
        while scheduler:
            results.append(scheduler.step())
    return results


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_chunked_and_batched_scores_equal_the_models_own(kind):
    runner = choose_runner(tiny(kind), 1000)
    assert type(runner) is ARCHITECTURES[kind][0]
    scheduler = Scheduler(runner, max_sequences=2, max_prompt_tokens=7)
    slots = [ScheduledSequence(job(list(range(3, 3 + length)), 6, logprobs=0)) for length in (20, 1, 9)]
    for slot in slots:
        scheduler.add(slot)
    results = [result for results in drain(scheduler) for result in results]
    for slot in slots:
        with torch.inference_mode():
            logprobs = tiny(kind)(torch.tensor([slot.token_ids])).logits[0, -7:-1].log_softmax(-1)
        scores = [step.scores[0].logprob for owner, step in results if owner is slot]
        assert scores == pytest.approx(logprobs.max(-1).values.tolist(), abs=1e-3)


def test_running_jobs_share_each_pass_and_a_long_prompt_stalls_none():
    scheduler = Scheduler(choose_runner(tiny("llama"), 0), max_sequences=4, max_prompt_tokens=8)
    for choice, length in enumerate([60, 3, 3]):
        scheduler.add(ScheduledSequence(job([5] * length, 4, choice=choice)))
    passes = [sorted(step.choice for _, step in results) for results in drain(scheduler)]
    assert passes[:4] == [[1, 2]] * 4


def test_choices_read_their_long_prompt_once():
    scheduler = Scheduler(choose_runner(tiny("llama"), 1000), max_sequences=4, max_prompt_tokens=8)
    prompt = list(range(41))
    slots = [ScheduledSequence(job(prompt, 6, choice=choice)) for choice in range(3)]
    for slot in slots:
        scheduler.add(slot)
    drain(scheduler)
    assert [slot.cached for slot in slots] == [0, 40, 40]
    assert slots[0].token_ids == slots[1].token_ids == slots[2].token_ids


def test_the_lowest_priority_number_gets_the_next_slot():
    scheduler = Scheduler(choose_runner(tiny("llama"), 0), max_sequences=1, max_prompt_tokens=8)
    for choice, priority in enumerate([0, 5, -1, 0]):
        scheduler.add(ScheduledSequence(job([5], 1, choice=choice, priority=priority)))
    assert [step.choice for results in drain(scheduler) for _, step in results] == [2, 0, 3, 1]


def test_the_prefix_cache_forgets_the_oldest():
    cache = PrefixCache(400)
    for token in (1, 2, 3):
        state = KeyValues()
        state.length = 100
        cache.add(None, [token] * 100, state)
    assert [cache.find(None, [token] * 50).length for token in (1, 2, 3)] == [0, 50, 50]


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({}, [0.2, 0.5, 0.3]),
        ({"temperature": 0.5}, [0.105, 0.658, 0.237]),
        ({"top_k": 2}, [0, 0.625, 0.375]),
        ({"top_p": 0.7}, [0, 0.625, 0.375]),
        ({"min_p": 0.5}, [0, 0.625, 0.375]),
    ],
)
def test_draws_follow_the_distribution(settings, shares):
    sampler = Sampler(job([0], seed=1, **{"temperature": 1} | settings))
    draws = Counter(sampler.draw(torch.tensor([0.2, 0.5, 0.3]).log()) for _ in range(3000))
    assert [draws[token] / 3000 for token in range(3)] == pytest.approx(shares, abs=0.03)


def test_a_resumed_draw_equals_the_undisturbed_one():
    settings = {"seed": 4, "temperature": 1, "frequency_penalty": 1.0}
    sampler = Sampler(job([0], **settings))
    whole = [sampler.draw(torch.zeros(5)) for _ in range(20)]
    resumed = Sampler(job([0], generated=whole[:8], **settings))
    assert [resumed.draw(torch.zeros(5)) for _ in range(12)] == whole[8:]
