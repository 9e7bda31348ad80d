"""Keys, model names, media and the request log: what all APIs share."""

import json
import logging

import anthropic
import openai
import pytest

from deployments.contracts.errors import SettingsError
from serve_app.access.keys import Keys
from serve_app.recording import destination
from tests.support.local import LocalGraph
from tests.support.models import load
from tests.support.scripted import scripted_model

NOTICE = "[An image was left out here, because this model reads only text.]"


@pytest.fixture
def guarded():
    return LocalGraph(scripted_model(), keys=["pilot=high-water"])


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        ({"authorization": "Bearer pilot"}, 401),
        ({"authorization": "bearer high-water"}, 200),
        ({"x-api-key": "high-water"}, 200),
        ({"authorization": "Bearer placeholder", "x-api-key": "high-water"}, 200),
    ],
)
async def test_a_key_is_taken_from_either_header(guarded, headers, status):
    assert (await guarded.http.get("/v1/models", headers=headers)).status_code == status


async def test_only_health_and_the_page_need_no_key(guarded):
    paths = {route.path for route in guarded.app.routes}
    assert {path for path in paths if (await guarded.http.get(path)).status_code != 401} == {"/", "/health", "/ping"}
    with pytest.raises(openai.AuthenticationError, match="not valid"):
        await guarded.openai("wrong").models.list()
    with pytest.raises(anthropic.AuthenticationError, match="not valid"):
        await guarded.anthropic("wrong").models.list()


def test_a_bare_key_may_end_in_padding():
    keys = Keys(["c2VjcmV0==", "a=b=c"])
    assert (keys.name("c2VjcmV0==")[:4], keys.name("b=c"), keys.name("a=b=c")) == ("key-", "a", None)


@pytest.mark.parametrize(
    ("entries", "words"),
    [(["a=x", "b=x"], "same secret"), (["a", "two words"], "key 2"), (["pilot="], "lacks"), (["a", "=", "x"], "lacks")],
)
def test_a_wrong_key_fails_at_start(entries, words):
    with pytest.raises(SettingsError, match=words):
        Keys(entries)


async def test_a_model_answers_to_its_aliases():
    graph = LocalGraph(load(aliases=["org/old", "claude-*"]))
    for name in ("org/old", "claude-haiku-5"):
        assert (await graph.message(model=name, max_tokens=1))["model"] == "m"
    assert (await graph.message(model="gpt-5", status=404))["error"]["type"] == "not_found_error"
    for client in (graph.openai(), graph.anthropic()):
        assert [model.id async for model in client.models.list()] == ["m", "org/old"]
        assert (await client.models.retrieve("org/old")).id == "org/old"


@pytest.mark.parametrize("replace_media", [False, True])
async def test_an_image_from_the_user_is_refused_or_replaced(replace_media):
    graph, status = LocalGraph(scripted_model(), replace_media=replace_media), 200 if replace_media else 400
    for path, field, kind in [
        ("/v1/chat/completions", "messages", "image_url"),
        ("/v1/responses", "input", "input_image"),
        ("/v1/messages", "messages", "image"),
    ]:
        turns = [{"role": "user", "content": ["hello", {"type": kind, "image_url": "data:image/png;base64,AAAA"}]}]
        reply = await graph.post(path, status, max_tokens=1, **{field: turns})
        assert NOTICE in graph.last_prompt() if replace_media else "no images" in reply["error"]["message"]


async def test_an_image_in_a_tool_result_is_always_replaced():
    graph = LocalGraph(scripted_model())
    call = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "c", "content": [{"type": "image_url"}]}
    await graph.chat(None, messages=[{"role": "assistant", "tool_calls": [call]}, result], max_tokens=1)
    assert NOTICE in graph.last_prompt()
    output = {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_image"}]}
    await graph.respond([{"type": "function_call", "call_id": "c", "name": "f"}, output], max_output_tokens=1)
    assert NOTICE in graph.last_prompt()


async def test_each_request_logs_one_line_without_its_text(guarded, caplog, monkeypatch):
    monkeypatch.setattr(destination, "logger", logging.getLogger(__name__))
    caplog.set_level(logging.INFO, __name__)
    await guarded.chat(status=401)
    guarded.http.headers["x-api-key"] = "high-water"
    usage = (await guarded.chat())["usage"]
    await guarded.chat(temperature="hello", status=400)
    lines = [json.loads(record.args[0]) for record in caplog.records if record.name == __name__]
    assert [(line["status"], line.get("key"), line.get("error")) for line in lines] == [
        (401, None, "Unauthorized"),
        (200, "pilot", None),
        (400, "pilot", "InvalidRequest"),
    ]
    assert (lines[1]["prompt_tokens"], lines[1]["output_tokens"]) == (
        usage["prompt_tokens"],
        usage["completion_tokens"],
    )
    assert not [word for word in ("hello", "high-water", "_ids") if word in json.dumps(lines)]
