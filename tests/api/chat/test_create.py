import asyncio

import openai
import pytest

from deployments.contracts.errors import InvalidRequest, Unavailable
from deployments.contracts.request import Decoding, Request, Sampling
from serve_app.http import replies
from tests.support.local import LocalGraph, until
from tests.support.models import load

HELLO = [{"role": "user", "content": "hello"}]
ANSWER = "Ahoy, 🌊 sailor."


async def test_a_whole_reply(graph):
    reply = await graph.openai().chat.completions.create(model="m", messages=HELLO)
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason, reply.model) == (ANSWER, "stop", "m")
    assert reply.usage.completion_tokens == len(graph.model.tokenizer.encode(ANSWER)) + 1
    assert reply.usage.prompt_tokens == (await graph.post("/tokenize", messages=HELLO))["count"]
    assert reply.usage.prompt_tokens_details.cached_tokens == 0


async def test_the_order_of_a_stream(graph):
    stream = await graph.openai().chat.completions.create(
        model="m", messages=HELLO, stream=True, stream_options={"include_usage": True}
    )
    role, *texts, finish, usage = chunks = [chunk async for chunk in stream]
    assert role.choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in texts) == ANSWER
    assert (finish.choices[0].delta.content, finish.choices[0].finish_reason) == (None, "stop")
    assert usage.choices == []
    assert [chunk.usage is not None for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert len({chunk.id for chunk in chunks}) == 1


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"n": 3},
        {"n": 2, "stop": "sail"},
        {"max_completion_tokens": 4, "max_tokens": 2},
        {"ignore_eos": True, "max_tokens": 20},
    ],
)
async def test_streamed_and_whole_replies_agree(graph, fields):
    fields |= {"logprobs": True, "top_logprobs": 1, "return_token_ids": True}
    whole = await graph.chat(**fields)
    chunks = await graph.chat(stream=True, stream_options={"include_usage": True}, **fields)
    assert chunks[-1]["usage"] == whole["usage"]
    assert chunks[0]["prompt_token_ids"] == whole["prompt_token_ids"]
    assert len(whole["choices"]) == fields.get("n", 1)
    assert whole["usage"]["prompt_tokens"] == len(whole["prompt_token_ids"])
    assert whole["usage"]["completion_tokens"] == sum(len(choice["token_ids"]) for choice in whole["choices"])
    for choice in whole["choices"]:
        parts = [part for chunk in chunks for part in chunk["choices"] if part["index"] == choice["index"]]
        assert "".join(part["delta"].get("content", "") for part in parts) == choice["message"]["content"]
        assert [token for part in parts for token in part["token_ids"]] == choice["token_ids"]
        assert [e for part in parts if part["logprobs"] for e in part["logprobs"]["content"]] == choice["logprobs"][
            "content"
        ]
        assert [part["finish_reason"] for part in parts if part["finish_reason"]] == [choice["finish_reason"]]


async def test_max_completion_tokens_wins(graph):
    reply = await graph.chat(max_completion_tokens=3, max_tokens=1)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (3, "length")


async def test_logprobs_have_text_and_bytes(graph):
    reply = await graph.openai().chat.completions.create(model="m", messages=HELLO, logprobs=True, top_logprobs=1)
    *content, end = reply.choices[0].logprobs.content
    assert bytes(byte for entry in content for byte in entry.bytes).decode() == ANSWER
    assert end.token == end.top_logprobs[0].token == "<|im_end|>"
    as_ids = await graph.chat(logprobs=True, return_tokens_as_token_ids=True)
    assert as_ids["choices"][0]["logprobs"]["content"][-1]["token"] == "token_id:2"


async def test_the_settings_reach_the_engine(graph):
    sampling = Sampling(
        temperature=0.5, top_p=0.6, top_k=7, min_p=0.1, presence_penalty=1, frequency_penalty=-1, repetition_penalty=1.2
    )
    decoding = {"min_tokens": 2, "stop_token_ids": [9], "priority": -3, "cache_salt": "s", "allowed_token_ids": [4]}
    given = {name: getattr(sampling, name) for name in Sampling.__struct_fields__}
    await graph.chat(seed=5, logit_bias={"12": -1000}, truncate_prompt_tokens=4, max_tokens=2, **given, **decoding)
    [prompt] = graph.prompts
    assert (prompt.sampling, prompt.decoding) == (sampling, Decoding(logit_bias={12: -100}, **decoding))
    assert (prompt.sequences[0].seed, len(prompt.sequences[0].prompt_ids)) == (5, 4)


async def test_a_final_message_is_continued_and_echoed(graph):
    messages = [*HELLO, {"role": "assistant", "content": "Well: "}]
    reply = await graph.chat(messages=messages, continue_final_message=True, echo=True, return_token_ids=True)
    assert graph.model.tokenizer.decode(reply["prompt_token_ids"]).endswith("<|im_start|>assistant\nWell: ")
    assert reply["choices"][0]["message"]["content"] == "Well: " + ANSWER


async def test_usage_in_streams(graph, script):
    assert all("usage" not in chunk for chunk in await graph.chat(stream=True))
    forced = LocalGraph(load(engine_args={"script": script}), force_include_usage=True)
    assert (await forced.chat(stream=True, max_tokens=2))[-1]["usage"]["completion_tokens"] == 2
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = await graph.chat("count", stream=True, stream_options=options, max_tokens=3)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [0, 1, 2, 3, 3, 3]


async def test_a_stop_string_frees_its_own_slot_while_another_choice_runs(script):
    graph = LocalGraph(load(engine_args={"script": script, "step_ms": 1}))
    request = asyncio.create_task(graph.complete(["count", "other"], stop="two", ignore_eos=True, max_tokens=8000))
    await until(lambda: graph.engine.running() == 2)
    await until(lambda: graph.engine.running() == 1, seconds=4)
    assert not request.done()
    request.cancel()
    await until(lambda: graph.engine.running() == 0, seconds=1)


async def test_a_client_that_stops_reading_is_cancelled(graph, monkeypatch):
    monkeypatch.setattr("serve_app.pipeline.stream.MAX_BACKLOG", 50)
    async with graph.pipeline.reply(await graph.pipeline.prepare(Request(model="m", inputs=["other"]))) as reply:
        await until(lambda: not graph.engine.running())
        with pytest.raises(Unavailable, match="did not read"):
            await reply.take()


async def test_a_silent_stream_gets_keep_alives(monkeypatch):
    monkeypatch.setattr(replies, "KEEP_ALIVE_S", 0.01)
    _, second, *_ = await LocalGraph(load(engine_args={"step_ms": 200})).chat(stream=True, max_tokens=1)
    assert second["choices"] == [{"index": 0, "delta": {}, "logprobs": None, "finish_reason": None}]


async def test_a_failure_in_mid_stream_ends_with_an_error_event():
    graph = LocalGraph(load(engine_args={"step_ms": 1}, resume_timeout_s=0.1))
    request = asyncio.create_task(graph.openai().chat.completions.create(model="m", messages=HELLO, stream=True))
    await until(graph.engine.running)
    graph.engine.close()
    stream = await request
    with pytest.raises(openai.APIError, match="no other took it over"):
        _ = [chunk async for chunk in stream]


async def test_the_engines_refusal_comes_before_the_stream(graph, monkeypatch):
    graph.engine.close()
    graph.services.set_limits({"start_timeout_s": 0.1})
    response = await graph.http.post("/v1/chat/completions", json={"prompt": "hello", "stream": True})
    assert (response.status_code, response.headers["retry-after"]) == (503, "10")

    def refuse():
        raise InvalidRequest("Too many.", "logprobs")

    monkeypatch.setattr(graph.engine, "check_health", refuse)
    assert (await graph.chat(stream=True, n=2, stop="x", status=400))["error"]["param"] == "logprobs"
