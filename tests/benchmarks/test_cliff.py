"""The cliff benchmark sends what the traces say, and its figures and verdicts follow from what it records."""

import asyncio
import json
import random
import statistics
from dataclasses import replace
from itertools import islice, pairwise
from operator import eq

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from tokenizers import Tokenizer

from benchmarks.agent_traffic.traces import Turn
from benchmarks.cliff.figures import Figures, summarise
from benchmarks.cliff.history import History, Writer
from benchmarks.cliff.load import Load, Method, Record, script
from benchmarks.cliff.plot import plot
from benchmarks.cliff.points import BATON, POINTS, Point, rounds
from benchmarks.cliff.scale import Scale, real_kv_tokens, simulated_engine
from benchmarks.cliff.table import table
from benchmarks.cliff.targets import TARGETS
from tests.support.models import smol_folder

TRACE = [
    Turn(40_000, 0, 200, 0),
    Turn(40_400, 39_950, 300, 9),  # It adds less than a line.
    Turn(50_000, 40_380, 100, 9),
    Turn(51_000, 45_000, 200, 9),  # An edit.
    Turn(20_000, 14_000, 200, 9),  # A compaction.
    Turn(21_000, 0, 200, 600),  # Nothing is left.
    Turn(22_000, 20_990, 200, 9),
]
METHOD = Method(Scale(20, 20), seed=0, warm_up_s=100, duration_s=200)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_file(str(smol_folder() / "tokenizer.json"))


@pytest.fixture(scope="module")
def writer(tokenizer):
    return Writer(tokenizer)


def prompts(tokenizer, history):
    for turn in TRACE:
        text = "".join("<|im_start|>{role}\n{content}<|im_end|>\n".format(**each) for each in history.follow(turn))
        yield tokenizer.encode(f"{text}<|im_start|>assistant\n").ids


def shared(one, other):
    return [*map(eq, one, other), False].index(False)


@pytest.mark.parametrize("divisor", [5, 20])
def test_the_history_follows_the_trace(tokenizer, writer, divisor):
    found = list(prompts(tokenizer, History(writer, divisor, "seed")))
    assert list(map(len, found)) == pytest.approx([turn.input / divisor for turn in TRACE], abs=3)
    wanted = [turn.shared / divisor for turn in TRACE[1:]]
    assert [shared(*pair) for pair in pairwise(found)] == pytest.approx(wanted, abs=16)


def test_a_salt_leaves_no_block_of_a_history_the_same(tokenizer, writer):
    one, again, other = (next(prompts(tokenizer, History(writer, 20, "seed", salt))) for salt in "aab")
    assert one == again
    assert shared(one, other) < 16


def test_scaled_outputs_keep_their_mean():
    chance = random.Random(0)
    assert statistics.mean(Scale(20).output(45, chance) for _ in range(2000)) == pytest.approx(2.25, rel=0.02)


def test_agents_join_at_a_random_turn_of_all_and_go_on_with_whole_conversations():
    conversations = [TRACE, [Turn(1, 0, 1, 0)]]
    scripts = [list(islice(script(conversations, str(seed), Scale()), 20)) for seed in range(400)]
    firsts = [turns[0][1] for turns in scripts]
    assert all(30 < firsts.count(turn) < 70 for turns in conversations for turn in turns)
    assert all(next(turn for number, turn, _ in turns if number).shared == 0 for turns in scripts)
    assert scripts[7] == list(islice(script(conversations, "7", Scale()), 20))


def test_a_scaled_engine_takes_the_scaled_time_for_the_same_work():
    def seconds(scale, is_mild=False):
        gpu = simulated_engine(scale, is_mild).engine_args["additional_config"]["simulated_gpu"]
        prompt, output = 80_000 / scale.tokens, 400 / scale.tokens
        prefill = prompt * (gpu["token_ms"] / 1e3 + gpu["prefill_context_ns"] / 1e9 * prompt / 2)
        decode = output * (gpu["step_ms"] / 1e3 + gpu["context_ns"] / 1e9 * prompt)
        return prefill * scale.time, decode * scale.time

    assert seconds(Scale()) == pytest.approx((3.44, 2.88))
    assert seconds(Scale(20, 10)) == pytest.approx((3.44, 2.88))
    assert seconds(Scale(20, 10), is_mild=True) == pytest.approx((3.44 / 5, 2.88))
    assert real_kv_tokens() == 50_000_000_000 // 2**17


async def test_the_load_records_finished_failed_and_open_turns_unscaled(writer):
    kinds, is_open = iter(["whole", "short", "open"]), asyncio.Event()

    async def answer(request):
        body, kind, response = await request.json(), next(kinds), web.StreamResponse()
        await response.prepare(request)
        await response.write(b'data: {"content": "Two words"}\n\n')
        if kind == "open":
            is_open.set()
            await asyncio.Event().wait()
        usage = {"prompt_tokens": 100, "cached_tokens": 80, "completion_tokens": body["max_tokens"] - (kind == "short")}
        await response.write(f"data: {json.dumps(usage | {'timings': {'held': 1.5}})}\n\ndata: [DONE]\n\n".encode())
        return response

    async with RawTestServer(answer) as server:
        load = Load(server.port, Point(BATON, 1), Method(Scale(20, 2000), 0, 0, 1e9), writer)
        applying = asyncio.create_task(load.apply([[Turn(2000, 0, 200, 1)]], agents=1))
        await is_open.wait()
        while not load.records[-1].arrivals:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        applying.cancel()
    whole, short, still_open = load.records
    assert (whole.prompt_tokens, whole.cached_tokens, whole.held_s, whole.arrivals[0][1]) == (2000, 1600, 2, 200)
    assert (whole.error, "9 tokens instead of 10" in short.error) == (None, True)
    assert (still_open.ended_s, still_open.arrivals[0][1]) == (None, 20)


def test_the_figures_cover_the_window_and_what_is_open_at_its_end():
    records = [
        Record(0, 0, 1000, [(90, 5000)], 95, 1000, 0, held_s=89),  # Within the warm-up.
        Record(0, 95, 1000, [(96, 100), (110, 100)], 110, 1000, 900),
        Record(0, 120, 1000, [(122, 100)], 130, 1000, 700),
        Record(0, 280, 1000, [(281, 300)]),  # It is still streaming.
        Record(1, 80, 1000, [(150, 100)], 160, 1300, 50, held_s=60),
        Record(1, 170, 1000, ended_s=171, error="cut"),
        Record(2, 140, 1000),  # It is still waiting.
        Record(None, 200, 10, [(203, 7000)], 204, 10, 10),
    ]
    assert summarise(records, 3, METHOD, can_hold=True, cpu_busy=0.5) == Figures(
        agents=3,
        tokens_per_s=3,
        late_tokens_per_s=3,
        hits=0.5,
        first_token_s={"p50": 2, "p90": 160, "p99": 160, "max": 160},
        longest_hold_s=160,
        turns={"min": 0, "median": 1, "max": 2},
        admitted_ratio=40 / 160,
        chat_p95_s=3,
        failed=1,
        errors=["cut"],
        prompt_ratio=1.1,
        cpu_busy=0.5,
    )
    assert summarise(records[:3], 1, METHOD, can_hold=True, cpu_busy=0).late_tokens_per_s == 0
    assert summarise(records, 3, METHOD, can_hold=False, cpu_busy=0).longest_hold_s == 0
    with pytest.raises(RuntimeError, match=r"No turn was finished.*cut"):
        summarise(records[5:], 3, METHOD, can_hold=True, cpu_busy=0)


def waits(p50=1, longest=200):
    return {"p50": p50, "p90": 2, "p99": 3, "max": longest}


def good(point):
    rate, chat_s = (450, 10) if point.setup.is_baton else (100, 100)
    turns = {"min": 1, "median": 2, "max": 3}
    return Figures(point.agents, rate, rate, 0.9, waits(), 200, turns, 0.5, chat_s, 0, [], 1, 0.5)


GOOD = {point.name: good(point) for point in POINTS}


@pytest.mark.parametrize(
    ("row", "name", "change"),
    [
        (0, "steep-baton240-44", {"tokens_per_s": 349}),
        (1, "steep-baton540-44", {"tokens_per_s": 449}),
        (2, "steep-baton540-33", {"tokens_per_s": 563}),
        (3, "steep-vllm-88", {"tokens_per_s": 181}),
        (4, "mild-baton240-44", {"tokens_per_s": 169}),
        (5, "steep-baton0-11", {"tokens_per_s": 465}),
        (6, "steep-baton240-11", {"first_token_s": waits(p50=1.04)}),
        (7, "mild-baton240-44", {"longest_hold_s": 265}),
        (8, "steep-baton540-88", {"first_token_s": waits(longest=595)}),
        (9, "steep-baton540-44", {"admitted_ratio": 0.49}),
        (10, "steep-baton240-44", {"chat_p95_s": 11}),
        (10, "steep-baton240-44", {"chat_p95_s": None}),
        (11, "steep-baton240x3-132", {"failed": 1}),
        (12, "steep-baton240x3-132", {"late_tokens_per_s": 404}),
    ],
)
def test_each_target_can_be_missed_alone(row, name, change):
    measured = GOOD | {name: replace(GOOD[name], **change)}
    assert [target.is_met(measured) for target in TARGETS] == [each != row for each in range(len(TARGETS))]
    assert table(measured).count("missed") == 1


def test_a_part_of_the_sweep_is_reported_without_verdicts(tmp_path):
    measured = {name: GOOD[name] for name in ("steep-vllm-22", "mild-baton240-22")}
    assert table(measured).count("not measured") == len(TARGETS)
    plot(measured, "Simulated", tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {"plot.png", "details.png"}


@pytest.mark.parametrize("jobs", [1, 2, 4])
def test_each_point_runs_once_and_has_its_server_to_itself(jobs):
    groups = list(rounds(POINTS, jobs))
    assert sorted(point.name for group in groups for point in group) == sorted(GOOD)
    assert all(len({point.setup for point in group}) == len(group) for group in groups)
    assert all(len(group) == 1 or sum(point.setup.replicas for point in group) <= jobs for group in groups)
    assert len(groups) <= {1: 29, 2: 16, 4: 8}[jobs]
