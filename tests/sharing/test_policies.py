"""What a key may do: its limits per minute, its models, its priority and its cache."""

import asyncio
import time
from datetime import UTC, datetime

import anthropic
import openai
import pytest

from deployments.contracts.errors import SettingsError
from serve_app.access import rates
from serve_app.errors import NotPermitted
from serve_app.settings.application import Settings
from serve_app.tools.address import Address
from serve_app.tools.registry import ServerRegistry
from tests.support.local import LocalGraph, MemoryKeyValueStore
from tests.support.scripted import scripted_model
from tests.support.teams import shared_graph, using

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
def clock(monkeypatch):
    now = [float(int(time.time()))]
    monkeypatch.setattr(rates, "time", lambda: now[0])
    return now


async def test_requests_per_minute_hold_across_replicas_and_slide(clock):
    kv_store, policies = MemoryKeyValueStore(), {"*": {"requests_per_minute": 5}}
    one, other = (using(shared_graph(policies=policies, kv_store=kv_store), "red") for _ in range(2))
    await one.chat()
    await other.post("/tokenize", prompt="x")
    clock[0] += 20
    racing = await asyncio.gather(*(g.http.post("/v1/completions", json={"prompt": "x"}) for g in (one, other) * 6))
    served = sum(response.status_code == 200 for response in racing)
    assert served <= 3
    for _ in range(3 - served):
        await asyncio.gather(*(graph.services.access.rates._exchange() for graph in (one, other)))
        await one.chat()
    refusal = await other.http.post("/v1/responses", json={"input": "hello"})
    assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "40")
    await other.get("/v1/models")
    await using(other, "blue").chat()
    clock[0] += 40
    await one.chat()
    await one.chat()
    await one.chat(status=429)


async def test_tokens_per_minute_count_prompts_at_once_and_outputs_as_they_come(clock):
    graph = using(shared_graph(policies={"red": {"tokens_per_minute": 100}}), "red")
    used = (await graph.chat())["usage"]["total_tokens"]
    counted = await graph.http.post("/tokenize", json={"prompt": "ebb and flow"})
    assert int(counted.headers["x-ratelimit-remaining-tokens"]) == 100 - used - counted.json()["count"]
    long = {"prompt": "ebb and flow " * 50, "max_tokens": 1}
    burst = await asyncio.gather(*(graph.http.post("/v1/completions", json=long) for _ in range(5)))
    assert sorted(response.status_code for response in burst) == [200, 429, 429, 429, 429]
    assert "100 tokens per minute" in (await graph.message(status=429))["error"]["message"]
    graph.services.set_limits({})
    await graph.chat()


async def test_what_is_only_stored_counts_as_tokens(sqlite):
    async with shared_graph(policies={"red": {"tokens_per_minute": 100}}, store=sqlite) as graph:
        await using(graph, "red").post("/v1/conversations", items=[{"role": "user", "content": "x" * 400}])
        await graph.post("/v1/conversations", status=429)


async def test_both_sdks_get_their_headers(clock):
    graph = shared_graph(policies={"red": {"requests_per_minute": 2, "tokens_per_minute": 9000}})
    raw = await graph.openai("red").chat.completions.with_raw_response.create(model="m", messages=HELLO, stream=True)
    fields = ("limit", "remaining", "reset")
    assert [raw.headers[f"x-ratelimit-{field}-requests"] for field in fields] == ["2", "1", "60s"]
    raw = await graph.anthropic("red").messages.with_raw_response.create(model="m", messages=HELLO, max_tokens=50)
    limit, remaining, reset = (raw.headers[f"anthropic-ratelimit-tokens-{field}"] for field in fields)
    assert int(remaining) < int(limit) == 9000
    assert 50 < (datetime.fromisoformat(reset) - datetime.now(UTC)).total_seconds() <= 60
    with pytest.raises(openai.RateLimitError):
        await graph.openai("red").responses.create(model="m", input="hello")
    with pytest.raises(anthropic.RateLimitError) as raised:
        await graph.anthropic("red").messages.create(model="m", messages=HELLO, max_tokens=50)
    assert raised.value.response.headers["anthropic-ratelimit-requests-remaining"] == "0"
    unlimited = await using(graph, "blue").http.post("/v1/completions", json={"prompt": "x"})
    assert not [name for name in unlimited.headers if "ratelimit" in name]


async def test_a_key_has_only_its_models():
    graph = shared_graph(policies={"*": {"models": ["other-*"]}, "blue": {"models": ["m*"]}})
    assert (await using(graph, "red").get("/v1/models"))["data"] == (await graph.get("/status"))["models"] == []
    for ask in (graph.chat, graph.respond, graph.message, graph.complete):
        assert "may not use the model 'm'" in (await ask(status=403))["error"]["message"]
    await graph.post("/tokenize", 403, prompt="x")
    await graph.post("/detokenize", 403, tokens=[1])
    await graph.get("/v1/models/m", 403)
    await using(graph, "blue").chat()


async def test_a_key_has_only_its_tool_servers():
    servers = {
        "tides": {"url": "http://127.0.0.1:9/mcp"},
        "web": {"url": "http://127.0.0.1:9/web", "serves": ["web_search"]},
    }
    settings = {"mcp_servers": servers, "mcp_allowed_urls": ["http://127.0.0.1:9/open"]}
    graph = using(shared_graph(policies={"red": {"tool_servers": []}}, **settings), "red")
    for named in (
        {"server_label": "tides"},
        {"server_label": "x", "server_url": "http://127.0.0.1:9/mcp"},
        {"server_label": "x", "server_url": "http://127.0.0.1:9/open/a"},
    ):
        await graph.respond(tools=[{"type": "mcp"} | named], status=403)
    assert (await graph.respond(tools=[{"type": "web_search"}]))["tools"] == []
    registry = ServerRegistry(Settings(models=[{"source": "x"}], **settings), lambda server: server == "tides")
    assert registry.find("tides", None, {}, "tools[0]")[0] == "tides"
    with pytest.raises(NotPermitted):
        registry.find("web", None, {}, "tools[0]")


def test_a_stdio_servers_secrets_are_redacted():
    address = Address(command=["tool"], env={"GITHUB_TOKEN": "ghp_12345678", "REGION": "eu-west-1"})
    assert address.redact("ghp_12345678 fails in eu-west-1") == "[redacted] fails in eu-west-1"


@pytest.mark.parametrize(("key", "asked", "given"), [("red", -9, 0), ("red", 4, 4), ("blue", -9, -5), ("ops", 0, 3)])
async def test_a_priority_is_clamped(key, asked, given):
    graph = using(shared_graph(policies={"blue": {"min_priority": -5}, "ops": {"min_priority": 3}}), key)
    for ask in (graph.chat, graph.respond, graph.message):
        await ask(priority=asked)
    assert [prompt.decoding.priority for prompt in graph.prompts] == [given] * 3


async def test_a_key_with_its_own_cache_shares_no_prefix():
    graph = shared_graph(scripted_model(max_cached_tokens=50_000), {"red": {"own_cache": True}})

    async def cached(key, **fields):
        reply = await using(graph, key).chat("ebb and flow " * 200, max_tokens=1, **fields)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    assert [await cached(key) for key in ("red", "red", "blue", "ops")] == [False, True, False, True]
    assert not await cached("blue", cache_salt=graph.prompts[0].decoding.cache_salt)


async def test_sealed_reasoning_opens_only_for_its_key():
    sealing = {"sealing_keys": ["0123456789abcdef"]}
    padding = {"instructions": "x " * 5000}
    graph = shared_graph(scripted_model(max_model_len=32768), **sealing)

    def resent(response):
        return [{"type": "reasoning", "encrypted_content": response["output"][0]["encrypted_content"]}, *HELLO]

    items = resent(await using(graph, "red").respond())
    await graph.respond(items, **padding)  # A body of this size leaves its items in a cache.
    assert "A greeting." in graph.last_prompt()
    assert "another API key" in (await using(graph, "blue").respond(items, status=400, **padding))["error"]["message"]
    await graph.respond(resent(await LocalGraph(scripted_model(), **sealing).respond()))

    thinking = {"thinking": {"type": "adaptive", "display": "omitted"}}
    turns = [
        *HELLO,
        {"role": "assistant", "content": (await using(graph, "red").message(**thinking))["content"]},
        *HELLO,
    ]
    for key, is_opened in (("red", True), ("blue", False)):
        await using(graph, key).message(turns, system="x " * 5000)
        assert ("A greeting." in graph.last_prompt()) == is_opened


def test_a_misspelt_policy_is_named():
    with pytest.raises(SettingsError, match=r"`user_config\.keys\.red\.token_per_minute`.*`tokens_per_minute`"):
        shared_graph(policies={"red": {"token_per_minute": 1}})
