import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from serve_app.api.chat import reader as chat
from serve_app.api.completions import reader as completions
from serve_app.http import body
from tests.support.cases import REQUESTS, check_request

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


@pytest.mark.parametrize("case", REQUESTS, ids=lambda case: case["id"])
async def test_request_cases(graph, case):
    await check_request(graph.http, case, "m")


@pytest.mark.parametrize(
    ("path", "fields", "param", "words"),
    [
        (CHAT, user([{"type": "image_url", "image_url": {"url": "x"}}]), "messages[0].content", "no images"),
        (CHAT, user([{"type": "input_audio", "input_audio": {}}]), "messages[0].content", "audio"),
        (CHAT, user([{"image_url": {"url": "x"}}]), "messages[0].content", "no images"),
        (CHAT, user(7), "messages[0].content", "a string or a list"),
        (CHAT, {"messages": ["hello"]}, "messages[0]", "should be an object"),
        (CHAT, {"temperature": "warm"}, "temperature", "'warm'"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "`logprobs`"),
        (CHAT, {"logit_bias": {"49152": 1}}, "logit_bias", "0 to 49151"),
        (CHAT, {"logit_bias": {"the": 1}}, "logit_bias.the", "integer"),
        (CHAT, {"stop_token_ids": [-1]}, "stop_token_ids", "-1"),
        (CHAT, {"min_tokens": 5, "max_tokens": 4}, "min_tokens", "above"),
        (CHAT, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "positive"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message", "both"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "`messages`"),
        (CHAT, {"chat_template_kwargs": nested(150)}, "chat_template_kwargs", "deep"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template", "not supported"),
        (CHAT, {"use_beam_search": True}, "use_beam_search", "not supported"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities", "not supported"),
        (CHAT, {"allowed_token_ids": [2], "min_tokens": 2}, "min_tokens", "only stop tokens"),
        (CHAT, {"tool_choice": "any"}, "tool_choice", "'required'"),
        (CHAT, {"tool_choice": {"type": "function"}}, "tool_choice", "is named as"),
        (
            CHAT,
            {"tools": [{"function": {"name": "f", "strict": True, "parameters": {"type": 1}}}]},
            "tools[0]",
            "schema",
        ),
        (CHAT, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs", "only one"),
        (CHAT, {"structured_outputs": {"json": "{"}}, "structured_outputs.json", "is wrong"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type", "'yaml'"),
        (COMPLETIONS, {"max_completion_tokens": 0}, "max_completion_tokens", "1"),
        (COMPLETIONS, {"prompt": ""}, "prompt", "empty"),
        (COMPLETIONS, {"prompt": []}, "prompt", "empty"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt", "token ids"),
        (COMPLETIONS, {"prompt": [10**30]}, "prompt", "0 to 49151"),
        (COMPLETIONS, {"prompt": ["a"] * 9, "n": 128}, "prompt", "1024 choices"),
        (COMPLETIONS, {"max_tokens": 0}, "max_tokens", "echo"),
        (COMPLETIONS, {"suffix": "end"}, "suffix", "not supported"),
        (COMPLETIONS, {"best_of": 3}, "best_of", "not supported"),
        ("/tokenize", {"prompt": None}, "prompt", "required"),
        ("/detokenize", {"tokens": [-5]}, "tokens", "-5"),
    ],
)
async def test_a_refusal_names_its_field(graph, path, fields, param, words):
    error = (await graph.post(path, 400, **{"prompt": "hello", "stream": True} | fields))["error"]
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert param in error["message"]
    assert words in error["message"]


async def test_context_overflow(graph):
    assert (await graph.complete([5] * 9000, stream=True, status=400))["error"] == {
        "message": "prompt is too long: 9000 tokens > 8192 maximum; the input exceeds the context window",
        "type": "invalid_request_error",
        "param": "prompt",
        "code": "context_length_exceeded",
    }


@pytest.mark.parametrize(
    "raw", [b"[]", b"null", b'{"prompt": "\xff"}', b"[" * 100_000, b'{"prompt": "a", "top_p": NaN}', b"prompt=hello"]
)
async def test_a_broken_body(graph, raw):
    response = await graph.http.post(CHAT, content=raw)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_encodings_and_half_a_surrogate_pair(graph, encoding):
    response = await graph.http.post("/tokenize", content='{"prompt":\r\n"é \\ud83c \\ud83c\\udf0a"}'.encode(encoding))
    assert graph.model.tokenizer.decode(response.json()["tokens"]) == "é \ufffd 🌊"


async def test_a_body_over_the_limit(graph, monkeypatch):
    monkeypatch.setattr(body, "MAX_BODY_BYTES", 2**20)
    assert "1 MiB" in (await graph.chat("a" * 2**20, status=413))["error"]["message"]


@pytest.mark.parametrize(("method", "path", "status"), [("POST", "/v1/nothing", 404), ("PUT", CHAT, 405)])
async def test_a_wrong_route(graph, method, path, status):
    response = await graph.http.request(method, path)
    assert response.status_code == status
    assert path in response.json()["error"]["message"]


KEYS = [
    "role",
    "content",
    "type",
    "text",
    "function",
    "name",
    "arguments",
    "tool_calls",
    "include_usage",
    "7",
    "json",
    "json_schema",
    "schema",
    "structural_tag",
    "mode",
]
VALUES = st.recursive(
    st.sampled_from([None, True, False, -1, 0, 2, 10**30, 0.5, "", "user", "assistant", "function", "{", "\ud83c"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=8,
)
FIELDS = sorted({*chat.ChatBody.model_fields, *completions.CompletionsBody.model_fields, *chat.UNSUPPORTED, "tokens"})


@settings(max_examples=600, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    path=st.sampled_from([CHAT, COMPLETIONS, "/tokenize", "/detokenize"]),
    fields=st.dictionaries(st.sampled_from(FIELDS), VALUES, min_size=1, max_size=2),
)
async def test_no_input_is_a_server_error(graph, path, fields):
    response = await graph.http.post(path, content=json.dumps({"prompt": "hello", "max_tokens": 2} | fields))
    assert response.status_code in (200, 400, 404)
    assert response.status_code != 200 or '"error"' not in response.text
