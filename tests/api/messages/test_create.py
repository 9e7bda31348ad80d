"""A Messages reply, and the prompt behind it."""

import anthropic
import pytest

from deployments.contracts.errors import Unavailable
from deployments.contracts.steps import Step
from serve_app.http import replies
from tests.support.local import LocalGraph
from tests.support.messages import check_stream, said
from tests.support.scripted import PORT, scripted_model

TIDE = {"name": "get_tide", "description": "Tide times.", "input_schema": PORT}
CALLS = [("tool_use", {"port": "Brest"}), ("tool_use", {"port": "Cork"})]
HELLO = [("thinking", "A greeting."), ("text", "Ahoy, 🌊 sailor.")]
USE = {"type": "tool_use", "id": "toolu_1", "name": "get_tide", "input": {"port": "Cork"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


@pytest.fixture
def graph():
    return LocalGraph(scripted_model(), sealing_keys=["sixteen characters"])


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def result(content, call_id="toolu_1", **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


@pytest.mark.parametrize(
    ("question", "fields", "content", "ending"),
    [
        ("hello", {}, HELLO, ("end_turn", None)),
        ("hello", {"thinking": {"type": "disabled"}}, HELLO[1:], ("end_turn", None)),
        ("hello", {"stop_sequences": ["greeting", ", 🌊"]}, [HELLO[0], ("text", "Ahoy")], ("stop_sequence", ", 🌊")),
        ("hello", {"max_tokens": 5}, [("thinking", "A greeting")], ("max_tokens", None)),
        ("Both ports?", {}, [("thinking", "Two calls."), ("text", "Looking."), *CALLS], ("tool_use", None)),
        ("Say nothing.", {}, [], ("end_turn", None)),
    ],
)
async def test_a_stream_and_a_whole_reply_say_the_same(graph, question, fields, content, ending):
    whole = await graph.message(question, tools=[TIDE], **fields)
    streamed = check_stream(await graph.message(question, tools=[TIDE], stream=True, **fields))
    assert said(whole) == said(streamed) == content
    assert whole["usage"] == streamed["usage"]
    assert [(reply["stop_reason"], reply["stop_sequence"]) for reply in (whole, streamed)] == [ending, ending]
    anthropic.types.Message.model_validate(whole)


@pytest.mark.parametrize("display", ["summarized", "omitted"])
async def test_the_sdk_carries_the_reasoning_through_a_tool_loop(graph, display):
    client, turns = graph.anthropic(), [user("Both ports?")]
    ask = {"model": "m", "max_tokens": 200, "tools": [TIDE], "thinking": {"type": "adaptive", "display": display}}
    async with client.messages.stream(messages=turns, **ask) as stream:
        first = await stream.get_final_message()
    assert first.content[0].thinking == ("" if display == "omitted" else "Two calls.")
    results = [result(time, call.id) for call, time in zip(first.content[2:], ("11:40", "12:10"), strict=True)]
    turns += [assistant(first.content), user(results)]
    second = await client.messages.create(messages=turns, **ask)
    assert second.content[0].text == "11:40 and 12:10."
    assert "<think>Two calls.</think>Looking.<tool_call>" in graph.last_prompt()
    del ask["max_tokens"]
    assert (await client.messages.count_tokens(messages=turns, **ask)).input_tokens == second.usage.input_tokens
    assert len(graph.prompts) == 2, "Counting must not touch Generate."


async def test_the_sdks_tool_runner_goes_on_without_a_thread(graph):
    @anthropic.beta_async_tool
    async def get_tide(port: str) -> str:
        return "11:40" if port == "Brest" else "12:10"

    messages = graph.anthropic().beta.messages
    runner = messages.tool_runner(model="m", max_tokens=200, tools=[get_tide], messages=[user("Both ports?")])
    assert (await runner.until_done()).content[0].text == "11:40 and 12:10."


async def test_without_a_key_omitted_thinking_is_sent_as_text():
    reply = await LocalGraph(scripted_model()).message(thinking={"type": "adaptive", "display": "omitted"})
    assert said(reply) == HELLO
    assert reply["content"][0]["signature"]


async def test_foreign_thinking_is_tolerated(graph):
    blocks = [
        {"type": "thinking", "thinking": "", "signature": "EqQBCkYIBx"},
        {"type": "thinking", "thinking": "", "signature": "baton1.AAAA"},
        {"type": "redacted_thinking", "data": "EqQB"},
        {"type": "thinking", "thinking": "Kept.", "signature": ""},
        {"type": "text", "text": "Hi."},
    ]
    await graph.message([user("a"), assistant(blocks), user("hello")])
    assert "assistant\n<think>Kept.</think>Hi.<|im_end|>" in graph.last_prompt()


async def test_cached_tokens_are_not_input_tokens(graph):
    async def with_cache(_):
        yield Step(0, [300], "length", cached_tokens=4)

    graph.engine._play = with_cache
    usage = check_stream(await graph.message(stream=True))["usage"]
    assert usage["cache_read_input_tokens"] == 4
    assert usage["input_tokens"] + 4 == len(graph.prompts[-1].sequences[0].prompt_ids)


async def test_a_full_window_has_a_stop_reason_of_its_own():
    graph = LocalGraph(scripted_model(max_model_len=32))
    assert (await graph.message("Sing.", max_tokens=32000))["stop_reason"] == "model_context_window_exceeded"
    error = await graph.message("word " * 40, status=400, stream=True)
    assert error["error"]["message"].startswith("prompt is too long: ")


async def test_a_wait_is_filled_with_pings(monkeypatch):
    monkeypatch.setattr(replies, "KEEP_ALIVE_S", 0.01)
    events = await LocalGraph(scripted_model(step_ms=60)).message(max_tokens=2, stream=True)
    assert {"type": "ping"} in events
    check_stream(events)


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({"tool_choice": {"type": "any"}}, {"tool_choice": "required"}),
        ({"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
        (
            {"tool_choice": {"type": "tool", "name": "get_tide"}},
            {"tool_choice": "named", "allowed_tools": ["get_tide"]},
        ),
        ({"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, {"parallel_calls": False}),
        ({"thinking": {"type": "enabled", "budget_tokens": 50}}, {"reasoning_budget": 50}),
    ],
)
async def test_the_wanted_shape_reaches_the_engine(graph, fields, wanted):
    await graph.message(tools=[TIDE], **fields)
    assert {key: getattr(graph.prompts[-1].constraints, key) for key in wanted} == wanted


async def test_sampling_and_the_output_format_reach_the_engine(graph):
    await graph.message(temperature=0.5, top_k=3, output_config={"format": {"type": "json_schema", "schema": PORT}})
    prompt = graph.prompts[-1]
    assert (prompt.sampling.temperature, prompt.sampling.top_k, prompt.constraints.format.value) == (0.5, 3, PORT)


async def test_a_final_assistant_turn_is_continued(graph):
    await graph.message([user("a"), assistant("The answer is")])
    assert graph.last_prompt().endswith("<|im_start|>assistant\nThe answer is")


async def test_the_billing_line_is_dropped_and_a_late_system_turn_stays_in_place(graph):
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cc_version=2; cch=1f;"},
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
    ]
    await graph.message([user("hello"), {"role": "system", "content": "It is noon."}], system=system)
    assert graph.last_prompt() == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nhello<|im_end|>\n"
        "<|im_start|>system\nIt is noon.<|im_end|>\n<|im_start|>assistant\n"
    )


async def test_a_deferred_tool_is_hidden_until_it_is_referred_to(graph):
    tools = [
        TIDE | {"name": "draw", "defer_loading": True},
        TIDE,
        {"type": "web_search_20250305", "name": "web_search"},
    ]
    await graph.message(tools=tools)
    assert [tool.name for tool in graph.prompts[-1].tools] == ["get_tide"]
    found = result([{"type": "tool_reference", "tool_name": "draw"}])
    await graph.message([user("a"), assistant([USE]), user([found])], tools=tools)
    assert [tool.name for tool in graph.prompts[-1].tools] == ["get_tide", "draw"]
    assert "The tool draw can now be called." in graph.last_prompt()


async def test_a_result_follows_its_call_and_says_what_it_could_not_hold(graph):
    content = [
        {"type": "text", "text": "Go on."},
        result([{"type": "text", "text": "No such port."}, IMAGE], is_error=True),
    ]
    await graph.message([user("a"), assistant([USE]), user(content)])
    assert graph.last_prompt().endswith(
        "tool get_tide\nError: No such port.\n[An image was left out here, because this model reads only text.]"
        "<|im_end|>\n<|im_start|>user\nGo on.<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "`max_tokens`"),
        ({"messages": []}, "`messages`"),
        ({"messages": [user([IMAGE])]}, "no images"),
        ({"messages": [user("a"), assistant([USE]), user("b")]}, "no `tool_result` for it follows"),
        ({"tool_choice": {"type": "tool"}, "tools": [TIDE]}, "`tool_choice.name`"),
        ({"tool_choice": {"type": "any"}}, "no `tools`"),
        ({"mcp_servers": [{"url": "x"}]}, "`mcp_servers`"),
    ],
)
async def test_bad_input_is_named_in_anthropics_shape(graph, fields, words):
    response = await graph.http.post("/v1/messages", json={"messages": [user("a")], "max_tokens": 9} | fields)
    body = response.json()
    assert (response.status_code, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert words in body["error"]["message"]
    assert body["request_id"] == response.headers["request-id"]


async def test_an_unreachable_stage_is_a_529(graph):
    async def refuse():
        raise Unavailable("The next stage could not start.")

    graph.stages["Preprocess"].set_replicas()
    graph.stages["Preprocess"].demand_replica = refuse
    response = await graph.http.post("/v1/messages", json={"messages": [user("a")], "max_tokens": 9})
    assert (response.status_code, response.headers["retry-after"]) == (529, "1")
    assert response.json()["error"]["type"] == "overloaded_error"
