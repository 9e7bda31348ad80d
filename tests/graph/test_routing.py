"""Routing on the real graph: three Generate replicas, and two of Preprocess."""

import asyncio
import random
from collections import Counter
from itertools import pairwise

import httpx2
import pytest
import yaml

from benchmarks.load import Workload, apply_load, words
from tests.support.models import smol_folder
from tests.support.server import Server

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    engine_args = {"step_ms": 2, "max_cached_tokens": 100_000}
    model = {"source": str(smol_folder()), "engine": "replay", "engine_args": engine_args, "replicas": 3}
    app = {
        "name": "baton",
        "import_path": "serve_app:build_app",
        "args": {"models": [model]},
        "deployments": [{"name": "Preprocess", "num_replicas": 2}],
    }
    (config := tmp_path_factory.mktemp("routing") / "config.yaml").write_text(yaml.safe_dump({"applications": [app]}))
    with Server.baton("--config", config) as server:
        server.wait_until_ready()
        yield server


@pytest.fixture
async def http(server):
    async with httpx2.AsyncClient(base_url=server.url, timeout=60, trust_env=False) as http:
        yield http


def generated(server):
    return [line for line in server.requests() if line["path"] == CHAT]


async def test_conversations_are_spread_and_find_their_cache(server):
    usage = {"stream_options": {"include_usage": True}}
    agents = Workload(users=12, rounds=5, tokens=4, system_words=500, prompt_words=200, turn_words=200, fields=usage)
    before = len(generated(server))
    users = await apply_load(server.port, CHAT, agents)
    turns = [(last, reply) for user in users for last, reply in pairwise(user)]
    found = sum(reply.cached_tokens > last.prompt_tokens - 40 for last, reply in turns)
    assert found >= 0.9 * len(turns)  # A third, by chance. A replica that answers late loses a turn.
    server.wait_for(lambda: len(generated(server)) == before + agents.requests, 30)
    served = Counter(line["replica"] for line in generated(server)[before:])
    assert len(served) == 3
    assert max(served.values()) <= agents.requests / 2


async def test_choices_that_end_apart_do_not_hang_the_router(http):
    body = {"prompt": "Hello", "n": 3, "stop": "boats"}
    replies = await asyncio.gather(*(http.post(CHAT, json=body) for _ in range(12)))
    assert [choice["finish_reason"] for reply in replies for choice in reply.json()["choices"]] == ["stop"] * 36


async def test_a_long_history_is_tokenized_by_one_replica(server, http):
    first, second = server.replicas("Preprocess")
    for seed in range(2):
        messages = [{"role": "user", "content": words(random.Random(seed), 500_000)}]
        before = [replica.cpu_times().user for replica in (first, second)]
        for _ in range(6):
            messages += [{"role": "assistant", "content": "ebb"}, {"role": "user", "content": "flow"}]
            assert (await http.post("/tokenize", json={"messages": messages})).status_code == 200
        less, more = sorted([first.cpu_times().user - before[0], second.cpu_times().user - before[1]])
        assert less < more / 4
