"""The agents' requests are what the benchmark's figures assume."""

import json
from itertools import pairwise
from operator import eq

import pytest

from benchmarks.agent_traffic.apis import CHAT, MESSAGES, RESPONSES
from benchmarks.agent_traffic.table import ratio_row
from benchmarks.agent_traffic.traces import Turn
from benchmarks.agent_traffic.traffic import Traffic
from tests.support.local import LocalGraph
from tests.support.models import KIMI, load, reference

TRACE = [
    Turn(14_000, 0, 200, 0),
    Turn(16_000, 13_952, 300, 9),
    Turn(17_000, 16_000, 100, 9),
    Turn(17_700, 15_000, 200, 9),  # An edit.
    Turn(15_000, 14_000, 200, 9),  # A compaction.
    Turn(15_700, 14_976, 200, 600),  # The user writes.
]


@pytest.fixture(scope="module")
def traffic():
    return Traffic(load(reference(KIMI)).tokenizer.encode)


@pytest.mark.parametrize(
    ("api", "script"), [(CHAT, "ASCII"), (MESSAGES, "Chinese"), (RESPONSES, "ASCII with an arrow")]
)
async def test_the_prompts_follow_the_trace(traffic, api, script):
    graph, history = LocalGraph(load(reference(KIMI))), traffic.history(script, "seed")
    for turn in TRACE:
        history.follow(turn)
        request = traffic.request(api, history)
        await graph.post(api.path, **(body := json.loads(request.body)))
    prompts = [prompt.sequences[0].prompt_ids for prompt in graph.prompts]
    assert list(map(len, prompts)) == pytest.approx([turn.input for turn in TRACE], rel=0.03)
    shared = [[*map(eq, *pair), False].index(False) for pair in pairwise(prompts[:-1])]
    assert shared == pytest.approx([turn.shared for turn in TRACE[1:-1]], abs=1200)
    assert request.body.isascii() == (script == "ASCII")
    marked = ["cache_control" in json.dumps(element) for element in body[api.array]]
    assert marked == [False] * (len(marked) - 1) + [api is MESSAGES]


@pytest.mark.parametrize(("ours", "baseline", "is_met"), [(25, [100], True), (26, [100], False), (1, [], None)])
def test_a_ratio_is_judged_only_against_a_baseline(ours, baseline, is_met):
    assert ratio_row("CPU", [ours], baseline, 0.25, "the baseline").is_met is is_met
