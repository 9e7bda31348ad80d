"""A model with an adapter, autoscaled and traced, on plain Ray. The tests run in order."""

import asyncio

import httpx2
import psutil
import pytest

from tests.support.cluster import Cluster, front_application, model_application
from tests.support.metrics import promtool, total
from tests.support.models import SMOL
from tests.support.traces import collector, parents
from tests.support.vllm import REAL_WEIGHTS, engine_cores, write_adapter

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

SCALING = {"max_replicas": 2, "upscale_delay_s": 0, "downscale_delay_s": 5, "look_back_period_s": 3}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    cluster.spans = []
    model = model_application(
        "m",
        source=SMOL,
        engine="vllm",
        engine_args=REAL_WEIGHTS | {"max_num_seqs": 2},
        adapters={"tuned": write_adapter(tmp_path_factory.mktemp("adapter"))},
        autoscaling=SCALING,
        actor_options={"num_gpus": 0.5},
    )
    cluster.write(front_application([]), model)
    with collector(cluster.spans) as env, cluster.start(1, env):
        cluster.server.wait_for(lambda: cluster.server.is_healthy() and cluster.replicas("Generate"), 600)
        yield cluster


@pytest.fixture
async def http(cluster):
    async with httpx2.AsyncClient(base_url=cluster.server.url, timeout=600, trust_env=False) as http:
        yield http


async def chat(http, headers=None, **fields):
    body = {"model": "m", "prompt": "Tell me of the sea.", "temperature": 0, "max_tokens": 8} | fields
    return (await http.post("/v1/chat/completions", json=body, headers=headers)).raise_for_status().json()


async def test_an_adapter_changes_the_reply_and_shares_no_cache_with_its_model(http):
    replies = [
        await chat(http, model=name, prompt="Tell me of the sea. " * 20) for name in ("m", "tuned", "m", "tuned")
    ]
    texts = [reply["choices"][0]["message"]["content"] for reply in replies]
    assert set(texts[::2]).isdisjoint(texts[1::2])
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    assert [count > 0 for count in cached] == [False, False, True, True]


async def test_vllms_span_is_below_generates(cluster, http):
    trace, parent = "ab" * 16, "cd" * 8
    await chat(http, {"traceparent": f"00-{trace}-{parent}-01"})
    await cluster.until(lambda: len(parents(cluster.spans, trace, parent)) == 5, 60)
    assert parents(cluster.spans, trace, parent) == {
        "Ingress": "client",
        "Preprocess": "Ingress",
        "Postprocess": "Ingress",
        "Generate": "Postprocess",
        "llm_request": "Generate",
    }


async def test_the_engines_queue_shows_in_the_gauges_and_adds_a_replica(cluster, http):
    def metrics():
        return httpx2.get(f"{cluster.server.url}/metrics", timeout=60, trust_env=False).text

    def states():
        return [total(metrics(), "baton_engine_requests", state=state) for state in ("running", "waiting")]

    # Twelve are far below the target of 32, so only the engine's queue can ask for a second replica.
    users = [asyncio.create_task(chat(http, max_tokens=1900, ignore_eos=True)) for _ in range(12)]
    try:
        await cluster.until(lambda: states() == [2, 10])
        promtool("check", "metrics", text="\n".join(line for line in metrics().split("\n") if "vllm:" not in line))
        assert 0 < total(text := metrics(), "baton_kv_cache_use_ratio") < 1
        assert total(text, "vllm:num_requests_waiting") == 10
        assert total(text, "vllm:generation_tokens_total") > 0
        await cluster.until(lambda: len(cluster.replicas("Generate")) == 2, 600)
    finally:
        for user in users:
            user.cancel()
    await cluster.until(lambda: states() == [0, 0])
    await cluster.until(lambda: len(engine_cores(psutil.Process(cluster.server.process.pid))) == 1)
    assert len(cluster.replicas("Generate")) == 1


async def test_a_killed_replica_takes_its_engine_along(cluster):
    """Or the engine would keep the GPU's memory from the replacement."""
    [replica] = [psutil.Process(replica["pid"]) for replica in cluster.replicas("Generate")]
    children = set(replica.children(recursive=True))
    assert set(engine_cores(replica)) < children <= set(cluster.server.processes())
    replica.kill()
    await cluster.until(lambda: children.isdisjoint(cluster.server.processes()), 20)
