"""A script that composes Baton with other deployments on a cluster of its own. `test_examples.py` runs it."""

import asyncio
import json
import re
import sys
import tempfile

import httpx2
import pytest
import ray
import ray.data
import yaml
from ray import serve

from examples.dataset import with_vectors
from examples.retrieval import build
from serve_app import ContextOverflow, InvalidRequest, ModelNotFound, RateLimited, Refused, Unauthorized, build_app
from tests.support.models import MINI_LM, smol_folder
from tests.support.scripted import scripted_settings
from tests.support.server import ROOT

HELLO = [{"role": "user", "content": "hello"}]
BODIES = {
    "chat": {"messages": HELLO},
    "completions": {"prompt": "hello", "max_tokens": 50},
    "responses": {"input": "hello"},
    "messages": {"messages": HELLO, "max_tokens": 50},
}


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Mine:
    def __init__(self, baton):
        self._baton = baton

    async def __call__(self, request):
        reply = await self._baton.remote(await request.json(), api_key="one")
        return reply["choices"][0]["message"]["content"]


async def until(condition):
    async with asyncio.timeout(30):
        while not await condition():  # noqa: ASYNC110
            await asyncio.sleep(0.2)


async def call_every_api(baton):
    for api, body in BODIES.items():
        method = getattr(baton, api)
        assert "sailor" in str(await method.remote(body, api_key="one"))
        events = [each async for each in method.options(stream=True).remote(body | {"stream": True}, api_key="one")]
        assert len(events) > 5
        assert "sailor" in str(events)
    for error, body, key in (
        (Unauthorized, {}, None),
        (ModelNotFound, {"model": "x"}, "one"),
        (InvalidRequest, {"temperature": float("nan")}, "one"),
        (ContextOverflow, {"prompt": "ebb " * 9000}, "one"),
    ):
        with pytest.raises(error):
            await baton.completions.remote({"prompt": "x"} | body, api_key=key)
        with pytest.raises(error) as raised:
            await anext(
                baton.options(stream=True).completions.remote({"prompt": "x", "stream": True} | body, api_key=key)
            )
    assert (raised.value.message[:18], raised.value.param) == ("prompt is too long", "prompt")

    async def is_limited():
        try:
            return not await baton.completions.remote({"prompt": "x", "max_tokens": 1}, api_key="two")
        except RateLimited:
            return True

    async def is_free():
        return not await is_limited()

    for stream in (False, True):  # The key may have one request at once, so its place shows whether that still runs.
        running = baton.options(stream=stream).chat.remote({"prompt": "x", "stream": stream}, api_key="two")
        await asyncio.sleep(1)
        assert await is_limited()
        running.cancel()
        await until(is_free)


def in_front(http):
    model = {"source": str(smol_folder()), "engine": "replay", **scripted_settings(step_ms=10)}
    with tempfile.NamedTemporaryFile() as log:
        settings = {"models": [model], "key_limits": {"b": 1}, "store": "off", "request_log": log.name}
        serve.run(Mine.bind(build_app(settings)), name="mine")
        assert "sailor" in http.post("/", json={"messages": HELLO}).text
        asyncio.run(call_every_api(serve.get_deployment_handle("Ingress", "mine")))
        assert {200, 400, 401, 404, 429, 499} <= {json.loads(line)["status"] for line in log}
    serve.delete("mine")


def guardrail_and_dataset(http):
    [app] = yaml.safe_load((ROOT / "examples/guardrail.yaml").read_text())["applications"]
    chatting = {"source": str(smol_folder()), "engine": "replay", **scripted_settings()}
    baton = serve.run(build_app(app["args"] | {"models": [chatting, {"source": MINI_LM}]}), name="baton")
    http.headers["x-api-key"] = "one"
    assert "sailor" in http.post("/v1/chat/completions", json={"messages": HELLO}).text
    abuse = "This is awful, useless, stupid garbage and I hate it."
    assert "guardrail has refused" in http.post("/v1/responses", json={"input": abuse}).text
    with pytest.raises(Refused, match="guardrail has refused"):
        serve.get_app_handle("baton").remote({"prompt": abuse}, api_key="one").result()
    metrics = http.get("/metrics").text
    assert re.search(r'^baton_.*key="a".* [1-9]', metrics, re.MULTILINE)

    texts = [f"A fine ferry, number {number}." for number in range(70)]
    rows = with_vectors(ray.data.from_items([{"text": text} for text in texts]), api_key="one").take_all()
    [last] = baton.embeddings.remote({"input": texts[-1]}, api_key="one").result()["data"]
    vectors = {row["text"]: row["vector"] for row in rows}
    assert (len(vectors), vectors[texts[-1]]) == (70, pytest.approx(last["embedding"], abs=1e-5))
    serve.delete("baton")


def retrieval(http):
    serve.run(build({}))
    documents = ["The library closes at six.", "The ferry to Cork leaves at 9:15.", "Owls hunt at night."]
    assert http.post("/documents", json=documents).json() == 3
    assert "9:15" in http.post("/ask", json={"question": "When does the ferry leave?"}).text
    assert http.post("/documents", json=[]).status_code == 400


def main(port, steps):
    ray.init(include_dashboard=False, object_store_memory=256 * 2**20, log_to_driver=False)
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    for step in steps:
        globals()[step](httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False))
    print("All is well.", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
