"""Limits, key files, the routes' description and the metrics' arithmetic, without Ray."""

import asyncio
import re
import time
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest
from jsonschema import Draft202012Validator

from deployments.contracts.errors import SettingsError, Unavailable
from deployments.generate.scaling import engine_load
from deployments.telemetry.reports import MetricFamily, Report, reports_of
from serve_app.access import keys
from serve_app.build.resolve import resolve
from serve_app.discovery.catalogue import Catalogue
from serve_app.discovery.status import PUBLISHED, ClusterStatus
from serve_app.settings.application import ModelSettings
from tests.support.local import LocalGraph, MemoryKeyValueStore, until
from tests.support.metrics import total
from tests.support.models import smol_folder
from tests.support.scripted import scripted_model


def keyed(graph, secret):
    graph.http.headers["x-api-key"] = secret
    return graph


async def test_a_keys_limit_holds_across_replicas_and_counts_background_runs(sqlite):
    settings = {
        "keys": ["a=one", "b=two"],
        "kv_store": MemoryKeyValueStore(),
        "key_limits": {"*": 2, "b": 9},
        "store": sqlite,
    }
    async with (
        LocalGraph(scripted_model(step_ms=20), **settings) as one,
        LocalGraph(scripted_model(), **settings) as other,
    ):
        queued = await keyed(one, "one").respond("x", background=True)
        running = asyncio.create_task(one.chat("x"))
        await until(lambda: one.engine.running() == 2)
        assert (await keyed(other, "one").chat(status=429))["error"]["code"] == "rate_limit_exceeded"
        assert (await other.message(status=429))["error"]["type"] == "rate_limit_error"
        await keyed(other, "two").chat()
        await one.post(f"/v1/responses/{queued['id']}/cancel")
        for _ in range(5):
            await keyed(other, "one").chat()
        running.cancel()


async def test_without_the_key_value_store_each_replica_counts_for_itself():
    async def fail(*_):
        raise Unavailable("gone")

    graph = LocalGraph(
        scripted_model(step_ms=20), key_limits={"*": 1}, kv_store=SimpleNamespace(put=fail, read=fail, delete=fail)
    )
    statuses = await asyncio.gather(*(graph.http.post("/v1/completions", json={"prompt": "x"}) for _ in range(3)))
    assert sorted(response.status_code for response in statuses) == [200, 429, 429]
    await graph.get("/metrics", status=503)


async def test_a_file_of_keys_is_followed_and_fails_closed(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "RELOAD_S", 0.01)
    (file := tmp_path / "keys").write_bytes("\ufeff# Pilots\r\na=one\r\n\r\n".encode())
    async with LocalGraph(scripted_model(), keys=keys.Keys([], str(file))) as graph:
        await keyed(graph, "one").chat()
        for text, status in [("a = two", 200), (None, 200), ("", 401), ("a=one", 200)]:
            (tmp_path / "new").write_text(text or "")
            file.unlink() if text is None else (tmp_path / "new").replace(file)
            await asyncio.sleep(0.3)
            await graph.chat(status=status)


async def test_the_description_has_every_route():
    graph = LocalGraph(scripted_model())
    described = await graph.get("/openapi.json")
    served = {
        (method.lower(), route.path.replace(":path", ""))
        for route in graph.app.routes
        for method in getattr(route, "methods", set()) - {"HEAD"}
    }
    only_refuse = {("get", "/v1/responses")}
    assert {(method, path) for path, item in described["paths"].items() for method in item} == served - only_refuse
    schema = described["paths"]["/v1/responses"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = Draft202012Validator(schema | {"components": described["components"]})
    assert [validator.is_valid({"input": given}) for given in ("hello", [], 7)] == [True, True, False]


async def test_labels_hold_nothing_of_a_client_and_a_prompt_counts_once():
    graph = LocalGraph(scripted_model("counted"))
    await graph.chat(model="unheard-of", status=404)
    await graph.get("/unheard-of", status=404)
    usage = (await graph.chat(n=3, return_timings=True))["usage"]
    text = (await graph.http.get("/metrics")).text
    assert "unheard-of" not in text
    assert [
        total(text, "baton_tokens_total", model="counted", kind=kind) for kind in ("prompt", "output", "reasoning")
    ] == [usage["prompt_tokens"], usage["completion_tokens"], usage["completion_tokens_details"]["reasoning_tokens"]]
    stages = set(re.findall(r'baton_stage_seconds_count\{model="counted",stage="(\w+)"\} 1', text))
    assert stages == {"ingress", "preprocess", "queue", "prefill", "decode", "postprocess"}


async def test_old_reports_are_folded_and_no_counter_moves():
    kv_store = MemoryKeyValueStore()
    graph, prefix = LocalGraph(scripted_model(), kv_store=kv_store), reports_of("baton")

    async def report(name, age_s):
        families = [
            MetricFamily(f"vllm:{kind}", kind, "", [(f"vllm:{kind}{end}", {}, 1)])
            for kind, end in (("counter", "_total"), ("gauge", ""))
        ]
        await kv_store.put(prefix + name, msgspec.json.encode(Report(time.time() - age_s, families)))

    async def seen():
        text = (await graph.http.get("/metrics")).text
        return total(text, "vllm:counter_total"), total(text, "vllm:gauge"), total(text, "vllm:gauge", replica="live")

    await report("live", 0)
    for count in (4, 7):
        for name in "abc":
            await report(f"{name}{count}", 5000)
        retiring = asyncio.gather(*(graph.services.aggregator.retire(prefix) for _ in range(2)))
        assert [await seen() for _ in range(3)] == [(count, 1, 1)] * 3
        await retiring
        assert (await seen(), len(kv_store.notes)) == ((count, 1, 1), 3)


@pytest.mark.parametrize(
    ("calls", "each", "wanted"),
    [
        (0, {}, 0),
        (96, {"running": 48}, 3),
        (2, {"running": 64}, 4),
        (20, {"running": 10, "kv_use": 1}, 2.5),
        (32, {"running": 10, "waiting": 6}, 3.2),
        (32, {"running": 14, "waiting": 2}, 1),
        (400, {"running": 10, "kv_use": 0.5, "held": 190, "kv_demand": 2}, 5),
        (0, {"held": 0, "kv_demand": 0.6}, 1.5),
    ],
)
def test_two_engines_load_asks_for_replicas(calls, each, wanted):
    context = SimpleNamespace(
        current_num_replicas=2,
        running_replicas="ab",
        total_num_requests=calls,
        aggregated_metrics={name: dict.fromkeys(["a", "b", "gone"], value) for name, value in each.items()},
        config=SimpleNamespace(target_ongoing_requests=32),
    )
    assert engine_load(context)[0] == pytest.approx(wanted)


async def test_a_model_stays_while_its_application_is_rebuilt_and_tells_when_it_cannot_wake():
    spec = scripted_model().spec
    generate = {"status": "UNHEALTHY", "replicas": [], "target_num_replicas": 1}
    generate["deployment_config"] = {"user_config": {PUBLISHED: msgspec.to_builtins(spec)}}
    answers = [("RUNNING", {spec.deployment: generate}), ("DEPLOYING", {}), ("DELETING", {})]

    async def ask():
        return {"applications": {"model-m": dict(zip(("status", "deployments"), answers.pop(0), strict=True))}}

    cluster = ClusterStatus("baton", Catalogue([]), ["model-*"], ask)
    for states in ({"m": "failed"}, {"m": "failed"}, {}):
        await cluster._update()
        assert cluster.states() == states


async def test_an_adapter_and_a_priority_reach_the_engine(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"r": 24}')
    settings = ModelSettings(source=str(smol_folder()), name="m", adapters={"pirate": str(tmp_path)})
    with pytest.raises(SettingsError, match="needs the vllm engine"):
        resolve(settings, "transformers")
    spec = resolve(settings, "vllm").spec
    assert spec.engine_args == {"enable_lora": True, "max_lora_rank": 32, "max_loras": 1}

    model = scripted_model()
    graph, jobs = LocalGraph(replace(model, spec=msgspec.structs.replace(model.spec, adapters=spec.adapters))), []
    run = graph.engine.run
    graph.engine.run = lambda job: jobs.append(job) or run(job)
    assert [(card["id"], card["parent"]) for card in (await graph.get("/v1/models"))["data"]] == [
        ("m", None),
        ("pirate", "m"),
    ]
    for ask, name in ((graph.chat, "m"), (graph.respond, "pirate"), (graph.message, "pirate")):
        assert (await ask(model=name, priority=-3))["model"] == name
    assert [(job.adapter, job.decoding.priority) for job in jobs] == [(None, -3), ("pirate", -3), ("pirate", -3)]
