"""Too many requests, too large ones, and input that would run for ever."""

import asyncio

import pytest
from pydantic import ValidationError

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.prompt import Prompt
from deployments.contracts.request import Constraints, Tool
from deployments.generate.grammar import probe as probe
from deployments.generate.grammar.builder import build_grammar
from serve_app.api.chat.reader import ChatBody
from serve_app.http import active_requests as active_requests
from tests.support.local import LocalGraph, until
from tests.support.models import load
from tests.support.scripted import scripted_model, scripted_settings


@pytest.mark.parametrize(("own", "shared"), [({"max_waiting": 2}, {}), ({}, {"max_requests": 3})])
async def test_past_a_bound_a_request_is_refused_before_its_stream(own, shared):
    graph, running = LocalGraph(load(**scripted_settings(step_ms=5, max_num_seqs=1), **own), **shared), []
    for count in (1, 2, 3):
        running.append(asyncio.create_task(graph.chat("x", max_tokens=60)))
        await until(lambda count=count: graph.engine.running() == count and graph.generator._steps)
    for path, status in (("/v1/chat/completions", 503), ("/v1/messages", 529)):
        asked = {"messages": [{"role": "user", "content": "x"}], "max_tokens": 1, "stream": True}
        response = await graph.http.post(path, json=asked)
        assert (response.status_code, response.headers["retry-after"], "overloaded" in response.text) == (
            status,
            "1",
            True,
        )
    await asyncio.gather(*running)
    await graph.chat()


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"tools": [{"function": {"name": "f"}}] * 2049}, 400, "2048"),
        ({"tools": [{"function": {"name": "f", "parameters": {"title": "a" * 2**20}}}]}, 400, "1 MiB"),
        ({"unread": [[]] * 1_000_001}, 413, "1,000,000"),
    ],
)
async def test_a_limit_is_named(fields, status, words):
    assert words in (await LocalGraph(scripted_model()).chat(status=status, **fields))["error"]["message"]


async def test_a_request_does_not_overload_the_engine_by_itself():
    await LocalGraph(load(**scripted_settings(), max_waiting=2)).chat(n=9, stop="never")


def test_only_the_first_wrong_item_is_reported():
    with pytest.raises(ValidationError) as raised:
        ChatBody.model_validate({"messages": None, "stop": [0] * 99, "logit_bias": dict.fromkeys("abc")})
    assert raised.value.error_count() <= 3


def test_a_schema_that_would_compile_for_ever_is_cut_off(monkeypatch):
    monkeypatch.setattr(probe, "TIMEOUT_S", 1)

    def grammar(count):
        properties = {f"p{number}": {"type": "string"} for number in range(count)}
        schema = {"type": "object", "properties": properties, "minProperties": count // 3, "maxProperties": count // 2}
        return build_grammar(
            load(), Prompt(model="m", sequences=[], tools=[Tool("f", "", schema, True)], constraints=Constraints())
        )

    with pytest.raises(InvalidRequest, match="too long"):
        grammar(20_000)
    monkeypatch.undo()
    assert "p5" in grammar(6)
