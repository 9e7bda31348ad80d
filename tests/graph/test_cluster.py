"""A cluster of two nodes, with two Ingress replicas and each model as an application. The tests run in order."""

import asyncio
import sys
import time

import httpx2
import psutil
import pytest

from tests.graph.test_replicas import own_port
from tests.support.cluster import Cluster, front_application, model_application
from tests.support.metrics import promtool, total
from tests.support.scripted import PORT, scripted_settings
from tests.support.traces import collector, parents

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="replicas have ports of their own only behind HAProxy")

QUICK = {"upscale_delay_s": 0, "downscale_delay_s": 3, "downscale_to_zero_delay_s": 8, "look_back_period_s": 3}


def model(name, **settings):
    return model_application(name, actor_options={"num_gpus": 0.25}, **settings)


class TwoNodes(Cluster):
    def deploy(self, *models, **limits):
        ingress = {"name": "Ingress", "num_replicas": 2, "user_config": limits}
        scaled = model(
            "m",
            autoscaling={"min_replicas": 0, "max_replicas": 2, **QUICK},
            **scripted_settings(step_ms=20, max_num_seqs=2),
        )
        postprocess = {"autoscaling": {"target_ongoing_requests": 8, "max_replicas": 2, **QUICK}}
        self.write(front_application([ingress], stages={"Postprocess": postprocess}), scaled, *models)

    def get(self, path, base=None):
        return httpx2.get((base or self.server.url) + path, headers={"x-api-key": "first"}, timeout=30)

    def states(self):
        return {card["id"]: card["state"] for card in self.get("/v1/models").json()["data"]}

    def ingresses(self):
        return [f"http://127.0.0.1:{own_port(psutil.Process(r['pid']))}" for r in self.replicas("Ingress")]

    async def chat(self, base=None, headers=None, **body):
        async with httpx2.AsyncClient(timeout=200, headers={"x-api-key": "first"} | (headers or {})) as http:
            return await http.post(
                f"{base or self.server.url}/v1/chat/completions", json={"model": "m", "prompt": "x"} | body
            )


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = TwoNodes(folder := tmp_path_factory.mktemp("cluster"))
    cluster.spans = []
    cluster.deploy(start_timeout_s=0.5)
    (folder / "keys").write_text("ops=first\n")
    with collector(cluster.spans) as env, cluster.start(2, env | {"BATON_API_KEYS_FILE": str(folder / "keys")}):
        cluster.server.wait_for(lambda: cluster.server.is_healthy() and len(cluster.replicas("Ingress")) == 2)
        yield cluster


def test_nothing_but_generation_wakes_a_model(cluster):
    for _ in range(3):
        counted = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
        url = f"{cluster.server.url}/v1/messages/count_tokens"
        assert httpx2.post(url, json=counted, headers={"x-api-key": "first"}, timeout=60).json()["input_tokens"]
        first = cluster.get("/metrics").text
        assert total(first, "baton_model_state", model="m", state="asleep") == 1
        assert (cluster.get("/health").status_code, cluster.states()) == (200, {"m": "asleep"})
        time.sleep(1)
    promtool("check", "metrics", text=first)


async def test_load_takes_a_model_from_zero_to_two_and_back(cluster):
    while cluster.states() == {"m": "asleep"}:  # The first may give up while Postprocess still loads the tokenizer.
        early = await cluster.chat()
        assert (early.status_code, early.headers["retry-after"]) == (503, "10")
    await cluster.until(lambda: cluster.states() == {"m": "ready"})
    cluster.deploy(start_timeout_s=120)
    await cluster.until(lambda: cluster.states() == {"m": "asleep"} and not cluster.replicas("Generate"))

    replies, seen, postprocess, before = [], {}, set(), cluster.get("/metrics").text

    async def user(base):
        while min(len(seen), len(postprocess)) < 2 and len(replies) < 2000:
            replies.append(await cluster.chat(base, max_tokens=20))
            seen.update({replica["pid"]: replica["on_gpu"] for replica in cluster.replicas("Generate")})
            postprocess.update(replica["pid"] for replica in cluster.replicas("Postprocess"))
        for _ in range(3):
            replies.append(
                await cluster.chat(
                    base, prompt="Both ports?", tools=[{"function": {"name": "get_tide", "parameters": PORT}}]
                )
            )

    # Twelve are far below the target of 32, so it is the engine's queue that asks for the second replica.
    await asyncio.gather(*map(user, cluster.ingresses() * 6))
    assert ({reply.status_code for reply in replies}, list(seen.values())) == ({200}, [True, True])
    # Serve's default policy scales Postprocess, by the load that its replicas report in place of Serve's own count.
    assert len(postprocess) == 2
    await cluster.until(lambda: len(cluster.replicas("Postprocess")) == 1)
    await cluster.until(lambda: cluster.states() == {"m": "asleep"} and not cluster.replicas("Generate"))

    usages = [reply.json()["usage"] for reply in replies]
    for base in cluster.ingresses():
        promtool("check", "metrics", text=(text := cluster.get("/metrics", base).text))

        def grown(name, text=text, **labels):
            return total(text, f"baton_{name}", **labels) - total(before, f"baton_{name}", **labels)

        assert grown("requests_total", api="chat", model="m", status="200") == len(replies)
        assert grown("time_to_first_token_seconds_count") == len(replies)
        assert grown("tokens_total", kind="prompt") == sum(usage["prompt_tokens"] for usage in usages)
        assert grown("tokens_total", kind="output") == sum(usage["completion_tokens"] for usage in usages)
        assert grown("tool_calls_total", outcome="valid") == 12 * 3 * 2


async def test_models_keys_and_limits_change_without_a_restart(cluster):
    cluster.deploy(model("a", engine_args={"step_ms": 20}))
    await cluster.until(lambda: cluster.states().get("a") == "ready" and cluster.replicas("Generate-a"))
    # A replica that is taking a new `user_config` does not count as running for a moment.
    await cluster.until(lambda: len(cluster.replicas("Ingress")) == 2)
    before, (one, other) = cluster.replicas(), cluster.ingresses()

    cluster.deploy(model("a", engine_args={"step_ms": 20}), model("b"), key_limits={"ops": 1})
    (cluster.folder / "keys").write_text("ops=first\nnew=second\n")
    await cluster.until(lambda: cluster.states().get("b") == "ready")
    assert (await cluster.chat(one, {"x-api-key": "second"}, model="a", max_tokens=1)).status_code == 200
    running = asyncio.create_task(cluster.chat(one, model="a", max_tokens=150))
    await asyncio.sleep(1)
    refused = await cluster.chat(other, model="a")
    assert (refused.status_code, refused.headers["retry-after"], (await running).status_code) == (429, "1", 200)
    assert (await cluster.chat(other, model="b", max_tokens=1)).status_code == 200

    cluster.deploy(model("a", engine_args={"step_ms": 20}))
    await cluster.until(lambda: "b" not in cluster.states() and not cluster.replicas("Generate-b"))
    await cluster.until(lambda: len(cluster.replicas("Ingress")) == 2)
    assert sorted(map(str, cluster.replicas())) == sorted(map(str, before))


async def test_a_trace_follows_the_request_through_the_stages(cluster):
    trace, parent = "ab" * 16, "cd" * 8
    await cluster.chat(headers={"traceparent": f"00-{trace}-{parent}-01"}, model="a", max_tokens=1)
    await cluster.until(lambda: sum(span.trace_id.hex() == trace for span in cluster.spans) == 4)
    assert parents(cluster.spans, trace, parent) == {
        "Ingress": "client",
        "Preprocess": "Ingress",
        "Postprocess": "Ingress",
        "Generate": "Postprocess",
    }


def test_counters_outlive_a_replica_and_a_stuck_one_stops_no_scrape(cluster):
    base = cluster.ingresses()[0]
    time.sleep(4)
    before = total(cluster.get("/metrics", base).text, "baton_requests_total")
    stuck = psutil.Process(cluster.replicas("Postprocess")[0]["pid"])
    stuck.suspend()
    psutil.Process(cluster.replicas("Ingress")[1]["pid"]).kill()
    try:
        assert total(cluster.get("/metrics", base).text, "baton_requests_total") == before > 0
    finally:
        stuck.resume()
