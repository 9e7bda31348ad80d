"""One response: its items, its events and its prompt."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deployments.contracts.errors import BatonError
from deployments.contracts.steps import Score, Step
from serve_app.api.common.raw_input import RawInput
from serve_app.api.responses import streams
from serve_app.runs import run
from tests.support.local import LocalGraph
from tests.support.responses import check_schema, check_stream, said
from tests.support.scripted import PATCH, PORT, scripted_model

TIDE = {"type": "function", "name": "get_tide", "description": "Tide times.", "parameters": PORT}
EDIT = {"type": "custom", "name": "apply_patch", "format": {"type": "grammar", "syntax": "lark", "definition": "a: b"}}
CHARTS = {"type": "namespace", "name": "charts", "description": "Sea charts.", "tools": [TIDE | {"name": "draw"}]}
TOOLS = [TIDE, EDIT, CHARTS, {"type": "web_search"}]
CALLS = [("function_call", '{"port": "Brest"}'), ("function_call", '{"port": "Cork"}')]
REPLIES = {
    "hello": [("reasoning", "A greeting."), ("message", "Ahoy, 🌊 sailor.")],
    "Both ports?": [("reasoning", "Two calls."), ("message", "Looking."), *CALLS],
    "Patch it.": [("custom_tool_call", PATCH)],
    "Chart it.": [CALLS[1]],
    "Say nothing.": [("message", "")],
}


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("question", REPLIES)
async def test_a_stream_and_a_whole_reply_say_the_same(graph, question, background):
    whole = await graph.respond(question, tools=TOOLS)
    streamed = check_stream(await graph.respond(question, tools=TOOLS, stream=True, background=background))
    assert said(whole) == said(streamed) == REPLIES[question]
    assert whole["usage"] == streamed["usage"]
    assert whole["status"] == streamed["status"] == "completed"
    assert await graph.get(f"/v1/responses/{streamed['id']}") == streamed
    assert await graph.get(f"/v1/responses/{whole['id']}") == whole


@pytest.mark.parametrize("question", REPLIES)
async def test_replies_and_events_fit_open_responses(graph, question):
    fields = {"text": {"format": {"type": "json_schema", "name": "n", "schema": PORT}}, "top_logprobs": 2}
    for more in ({}, fields, {"max_output_tokens": 9, "reasoning": {"effort": "minimal"}}, {"background": True}):
        events = await graph.respond(question, tools=TOOLS, stream=True, **more)
        for payload in [*events, events[-1]["response"]]:
            check_schema(payload)


async def test_the_sdk_finishes_a_tool_loop(graph):
    client = graph.openai()
    async with client.responses.stream(model="m", input="Both ports?", tools=[TIDE], store=False) as stream:
        first = await stream.get_final_response()
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": time}
        for call, time in zip(first.output[2:], ["11:40", "12:10"], strict=True)
    ]
    history = [user("Both ports?"), *(item.model_dump() for item in first.output), *results]
    second = await client.responses.create(model="m", input=history, tools=[TIDE], instructions="Be brief.")
    assert second.output_text == "11:40 and 12:10."
    assert graph.last_prompt().count("<|im_start|>assistant") == 2
    assert "<think>Two calls.</think>Looking.<tool_call>" in graph.last_prompt()
    assert "tool get_tide\n11:40" in graph.last_prompt()
    assert "system\nBe brief." in graph.last_prompt()
    counted = await client.responses.input_tokens.count(input=history, tools=[TIDE], instructions="Be brief.")
    assert counted.input_tokens == second.usage.input_tokens
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens


async def test_custom_and_namespace_tools_are_functions_to_the_model(graph):
    chart = await graph.respond("Chart it.", tools=TOOLS)
    assert chart["output"][0].items() >= {"name": "draw", "namespace": "charts"}.items()
    assert [tool["type"] for tool in chart["tools"]] == ["function", "custom", "namespace"]
    assert "Sea charts." in graph.last_prompt()
    assert "lark grammar:\\na: b" in graph.last_prompt()
    [patch] = (await graph.respond("Patch it.", tools=TOOLS))["output"]
    result = {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "Done."}
    await graph.respond([*chart["output"], user("Patch it."), patch, result], tools=TOOLS)
    assert '{"name": "charts__draw", "arguments": {"port": "Cork"}}' in graph.last_prompt()
    assert json.dumps({"input": PATCH}, ensure_ascii=False) in graph.last_prompt()


@given(st.text(), st.booleans(), st.integers(1, 9))
def test_raw_input_is_the_same_however_it_is_cut(text, ensure_ascii, size):
    arguments, reader = json.dumps({"input": text, "more": "x"}, ensure_ascii=ensure_ascii), RawInput()
    assert "".join(reader.feed(arguments[at : at + size]) for at in range(0, len(arguments), size)) == text
    assert reader.finish() == ""


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a"}', "a"),
        ('{"n": "1", "input": "a"}', "a"),
        ('{"input": 4}', '{"input": 4}'),
        ("{}", ""),
        ('{"input": "a\nb \\q \\ud83c!"}', "a\nb \\q \ufffd!"),
    ],
)
def test_raw_input_in_another_form_is_not_lost(arguments, text):
    reader = RawInput()
    assert "".join(map(reader.feed, arguments)) + reader.finish() == text


@pytest.mark.parametrize(
    ("choice", "mode", "names"),
    [
        ("none", "none", None),
        ("required", "required", None),
        ({"type": "function", "name": "get_tide"}, "named", ["get_tide"]),
        ({"type": "function", "name": "draw"}, "named", ["charts__draw"]),
        ({"type": "custom", "name": "apply_patch"}, "named", ["apply_patch"]),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "charts"}, EDIT]},
            "required",
            ["charts__draw", "apply_patch"],
        ),
    ],
)
async def test_every_tool_choice_reaches_the_prompt(graph, choice, mode, names):
    check_stream(await graph.respond(tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, stream=True))
    constraints = graph.prompts[-1].constraints
    assert (constraints.tool_choice, constraints.allowed_tools, constraints.parallel_calls) == (mode, names, False)


async def test_a_token_limit_gives_incomplete_wherever_it_falls(graph):
    whole = await graph.respond("Both ports?", tools=TOOLS)
    cut_kinds = set()
    for limit in range(1, whole["usage"]["output_tokens"]):
        response = check_stream(
            await graph.respond("Both ports?", tools=TOOLS, max_output_tokens=limit, stream=True, store=False)
        )
        assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
        assert response["usage"]["output_tokens"] == limit
        for item, wanted, full in zip(response["output"], said(response), said(whole), strict=False):
            assert item["status"] == "incomplete" or wanted == full
        assert "incomplete" not in [item["status"] for item in response["output"][:-1]]
        cut_kinds |= {item["type"] for item in response["output"] if item["status"] == "incomplete"}
    assert cut_kinds == {"reasoning", "message", "function_call"}


@pytest.mark.parametrize("merged", [False, True], ids=["token by token", "in one step"])
@pytest.mark.parametrize("question", ["hello", "Both ports?"])
async def test_logprobs_are_those_of_the_answers_tokens(graph, question, merged, monkeypatch):
    play = graph.engine._play

    async def at_once(job):
        ids = [step.token_ids[0] async for step in play(job)]
        yield Step(0, ids, "stop", 0, [Score(0.0, [(token, 0.0)]) for token in ids])

    if merged:
        monkeypatch.setattr(graph.engine, "_play", at_once)
    include = ["message.output_text.logprobs"]
    events = await graph.respond(question, tools=[TIDE], include=include, top_logprobs=1, stream=True)
    [part] = check_stream(events)["output"][1]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in part["logprobs"]).decode().startswith(part["text"])
    assert len(part["logprobs"]) == len(graph.model.tokenizer.encode(part["text"]))
    assert part["logprobs"] == [entry for event in events if "delta" in event for entry in event.get("logprobs", [])]
    assert all(len(entry["top_logprobs"]) == 1 for entry in part["logprobs"])


async def test_reasoning_comes_back_from_its_text_or_its_seal(graph):
    reasoning, message = (await graph.respond(store=False))["output"]
    blob = reasoning["encrypted_content"]
    assert "greeting" not in blob
    for replayed in ({"encrypted_content": blob}, {"content": reasoning["content"], "encrypted_content": "baton1.AA"}):
        item = {"type": "reasoning", "id": reasoning["id"], "summary": [], **replayed}
        await graph.respond([user("Hi."), item, message, user("hello")], store=False)
        assert "<think>A greeting.</think>Ahoy" in graph.last_prompt()
    changed = {"type": "reasoning", "encrypted_content": blob[:12] + blob[12:].swapcase()}
    assert (await graph.respond([changed], status=400))["error"]["param"] == "input[0].encrypted_content"
    await graph.respond([user("hello"), {"type": "reasoning", "id": "rs_1", "encrypted_content": "gAAAAAforeign"}])


async def test_the_first_sealing_key_seals_and_all_open():
    old, new = "o" * 16, "n" * 16
    before, during, after = (LocalGraph(scripted_model(), sealing_keys=keys) for keys in ([old], [new, old], [new]))

    async def replay(source, target, status):
        blob = (await source.respond())["output"][0]["encrypted_content"]
        await target.respond([{"type": "reasoning", "encrypted_content": blob}, user("hello")], status=status)

    await replay(before, during, 200)
    await replay(during, after, 200)
    await replay(before, after, 400)


async def test_truncation_drops_whole_old_turns_and_keeps_the_instructions():
    graph = LocalGraph(scripted_model(max_model_len=256))
    turns = [
        item for n in range(30) for item in (user(f"question {n}"), {"role": "assistant", "content": "An answer."})
    ]
    rounds = [
        item
        for n in range(30)
        for item in (
            {"type": "function_call", "call_id": f"c{n}", "name": "f", "arguments": f'{{"n": {n}}}'},
            {"type": "function_call_output", "call_id": f"c{n}", "output": f"result {n}"},
        )
    ]
    refused = await graph.respond([*turns, user("hello")], status=400)
    assert (refused["error"]["code"], refused["error"]["param"]) == ("context_length_exceeded", "input")
    fields = {"truncation": "auto", "instructions": "Be brief.", "max_output_tokens": 40}
    reply = await graph.respond([*turns, user("hello")], **fields)
    assert 256 - 40 - 22 < reply["usage"]["input_tokens"] <= 256 - 40
    assert graph.last_prompt().startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nquestion ")
    counted = await graph.post("/v1/responses/input_tokens", input=[*turns, user("hello")], **fields)
    assert counted["input_tokens"] == reply["usage"]["input_tokens"]
    await graph.respond([*turns, user("hello"), *rounds], **fields)
    assert "Be brief.<|im_end|>\n<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant" in graph.last_prompt()
    assert graph.last_prompt().count("<tool_call>") == graph.last_prompt().count("result") > 1
    assert "result 29" in graph.last_prompt()
    await graph.respond("ebb " * 300, status=400, **fields)


@pytest.mark.parametrize("background", [False, True])
async def test_a_long_wait_is_filled_with_events(sqlite, monkeypatch, background):
    for module in (run, streams):
        monkeypatch.setattr(module, "KEEP_ALIVE_S", 0.05)
    async with LocalGraph(scripted_model(step_ms=600), store=sqlite) as graph:
        events = await graph.respond("x", max_output_tokens=1, stream=True, background=background)
    check_stream(events)
    assert [event["type"] for event in events].count("response.in_progress") > 2


async def test_a_failure_in_mid_stream_ends_with_error_and_failed(graph, monkeypatch):
    play = graph.engine._play

    async def dying(job):
        async for count, step in _numbered(play(job)):
            if count == 6:
                raise BatonError("The engine failed.")
            yield step

    monkeypatch.setattr(graph.engine, "_play", dying)
    events = await graph.respond("x", stream=True)
    response = check_stream(events)
    assert events[-2]["message"] == events[-2]["error"]["message"] == response["error"]["message"]
    assert (response["status"], response["output"][0]["status"]) == ("failed", "incomplete")
    assert await graph.get(f"/v1/responses/{response['id']}") == response
    for event in events:
        check_schema(event)


async def _numbered(steps):
    count = 0
    async for step in steps:
        yield (count := count + 1), step


IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AA"}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": [4]}, "input[0]"),
        ({"input": [{"type": "harpoon"}]}, "input[0].type"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": [{"role": "tool", "content": "x"}]}, "input[0].role"),
        ({"input": [user([IMAGE])]}, "input[0].content"),
        ({"input": [user("x"), {"type": "function_call_output", "call_id": 5}]}, "input[1].call_id"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"tools": [{"type": "harpoon"}]}, "tools[0].type"),
        ({"tools": [CHARTS, TIDE | {"name": "charts__draw"}]}, "tools[1]"),
        ({"tools": [TOOLS[3], TIDE | {"strict": True, "parameters": {"type": 4}}]}, "tools[1]"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "file_search"}}, "tool_choice"),
        ({"tool_choice": ["auto"]}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "name": "n"}}}, "text.format.schema"),
        ({"metadata": {str(n): "" for n in range(17)}}, "metadata"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"prompt": {"id": "p"}}, "prompt"),
        ({"model": "other"}, "model"),
        ({"previous_response_id": "chatcmpl-1"}, "previous_response_id"),
        ({"previous_response_id": "resp_\0"}, "previous_response_id"),
        ({"previous_response_id": "resp_1", "conversation": "conv_1"}, "conversation"),
    ],
)
async def test_bad_input_is_a_400_that_names_the_field(graph, fields, param):
    assert (await graph.respond(**fields, stream=True, status=400))["error"]["param"] == param


async def test_without_a_store_only_what_needs_one_is_refused():
    graph = LocalGraph(scripted_model())
    assert (await graph.respond())["store"] is False
    for fields in ({"background": True}, {"previous_response_id": "resp_1"}, {"conversation": "conv_1"}):
        assert "turned off" in (await graph.respond(**fields, status=400))["error"]["message"]
