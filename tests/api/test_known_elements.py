"""Messages and tools that Ingress has seen before are not read again, and that changes no prompt and no error."""

import json

import pytest

from deployments.runtime.memory import DEFAULT_CACHE_MIB, STATS, limit_caches
from serve_app.http import body as body_module
from tests.support.local import LocalGraph
from tests.support.metrics import total
from tests.support.models import load

CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


def chat(turns):
    messages = [{"role": "system", "content": "Be brief. " * 900}, {"role": "user", "content": "Fix → it."}]
    for turn in range(turns):
        call = {"id": f"c{turn}", "function": {"name": "read", "arguments": "{}"}}
        messages += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": f"潮水 {turn}"},
        ]
    return {"messages": messages, "tools": [{"function": {"name": "read", "parameters": SCHEMA}}], "max_tokens": 1}


def messages(turns):
    given = [{"role": "user", "content": "Fix → it. " * 900}]
    for turn in range(turns):
        given += [
            {"role": "assistant", "content": f"Turn {turn}."},
            {"role": "assistant", "content": [{"type": "tool_use", "id": f"c{turn}", "name": "read", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": f"c{turn}", "content": "潮水"}]},
        ]
    return {"messages": given, "tools": [{"name": "read", "input_schema": SCHEMA}], "max_tokens": 1}


BOTH = pytest.mark.parametrize(("path", "history"), [(CHAT, chat), (MESSAGES, messages)])


@pytest.fixture
def graph():
    limit_caches(DEFAULT_CACHE_MIB)
    return LocalGraph(load())


async def outcome(graph, path, content):
    response = await graph.http.post(path, content=content)
    return graph.last_prompt() if response.status_code == 200 else (response.status_code, response.json()["error"])


@BOTH
async def test_a_turn_converts_only_its_new_messages(graph, path, history):
    await graph.post(path, **history(5))
    misses = {name: STATS[name].misses for name in ("messages", "tools", "conversations")}
    await graph.post(path, **history(6))
    new = len(history(6)["messages"]) - len(history(5)["messages"])
    assert {name: STATS[name].misses - before for name, before in misses.items()} == {
        "messages": new,
        "tools": 0,
        "conversations": 0,
    }
    text = (await graph.http.get("/metrics")).text
    assert total(text, "baton_cache_lookups_total", cache="messages", result="hit") == STATS["messages"].hits > 0
    assert total(text, "baton_cache_bytes", cache="messages") > 9000


@BOTH
async def test_known_elements_change_no_prompt_and_no_error(graph, monkeypatch, path, history):
    good = history(3)
    plain, turns = json.dumps(good), good["messages"]
    bodies = [
        plain,
        json.dumps(history(4), ensure_ascii=False, indent=1),
        "\ufeff" + plain,
        plain.replace("Fix", "\\ud83d Fix"),
        plain.replace('"role"', '"x": NaN, "role"'),
        plain[:-1],
        *(json.dumps(good | {"messages": [*turns, wrong]}) for wrong in (1, None, [], {"role": "x"}, turns[-2])),
        json.dumps(good | {"messages": turns[:1] + turns[3:]}),
        *(json.dumps(good | {"tools": wrong}) for wrong in ([1], [{"name": ""}], {}, None, good["tools"] * 2)),
        json.dumps(good | {"stop": ["a"], "stop_sequences": [1]}),
    ]
    cached = [await outcome(graph, path, body) for body in bodies * 2]
    monkeypatch.setattr(body_module, "_PARSED_WHOLE_BYTES", 2**30)
    assert cached == [await outcome(graph, path, body) for body in bodies] * 2
    assert {type(result) for result in cached} == {str, tuple}


async def test_bytes_that_are_no_text_are_refused_by_their_place(graph):
    status, error = await outcome(graph, CHAT, json.dumps(chat(1)).encode().replace(b"Fix", b"\xff"))
    assert (status, "not valid JSON in `messages[1]`" in error["message"]) == (400, True)


async def test_a_replica_without_caches_serves_the_same_prompt(graph):
    await graph.post(CHAT, **chat(2))
    expected = graph.last_prompt()
    limit_caches(0)
    try:
        await graph.post(CHAT, **chat(2))
        assert (graph.last_prompt(), sum(stats.bytes for stats in STATS.values())) == (expected, 0)
    finally:
        limit_caches(DEFAULT_CACHE_MIB)
