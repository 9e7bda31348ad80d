"""One model output gives one reply, whichever API asks for it."""

import json

import pytest

from deployments.contracts.steps import Step
from tests.support import messages, responses
from tests.support.cases import OUTPUTS, check_parse, played
from tests.support.local import LocalGraph
from tests.support.scripted import PORT


def parsed(reasoning, content, calls, finish_reason):
    calls = [dict(zip(("id", "name", "arguments"), call, strict=True)) for call in calls]
    return {"reasoning": reasoning, "content": content, "tool_calls": calls, "finish_reason": finish_reason}


async def chat(graph, request, stream):
    reply = await graph.chat(stream=stream, **request)
    choices = [choice for chunk in (reply if stream else [reply]) for choice in chunk["choices"]]
    pieces = [choice["delta" if stream else "message"] for choice in choices]
    calls = []
    for call in (call for piece in pieces for call in piece.get("tool_calls") or ()):
        if "id" in call:
            calls.append([call["id"], call["function"]["name"], ""])
        calls[call.get("index", -1)][2] += call["function"]["arguments"]
    texts = ["".join(piece.get(key) or "" for piece in pieces) for key in ("reasoning", "content")]
    return parsed(*texts, calls, choices[-1]["finish_reason"])


async def respond(graph, request, stream):
    body = {key: request[key] for key in ("stop", "parallel_tool_calls", "tool_choice") if key in request}
    body["tools"] = [tool["function"] for tool in request.get("tools", ())]
    if isinstance(choice := request.get("tool_choice"), dict):
        body["tool_choice"] = {"type": "function"} | choice["function"]
    if form := request.get("response_format"):
        body["text"] = {"format": {"type": form["type"]} | form.get("json_schema", {})}
    reply = await graph.respond(stream=stream, **body)
    reply = responses.check_stream(reply) if stream else reply
    texts = ["".join(t for kind, t in responses.said(reply) if kind == wanted) for wanted in ("reasoning", "message")]
    calls = [(item["call_id"], item["name"], item["arguments"]) for item in reply["output"] if "call_id" in item]
    ending = {"incomplete": "length", "completed": "tool_calls" if calls else "stop"}[reply["status"]]
    return parsed(*texts, calls, ending)


async def message(graph, request, stream):
    choice, stop = request.get("tool_choice", "auto"), request.get("stop", [])
    choice = {"type": "tool"} | choice["function"] if isinstance(choice, dict) else {"type": choice}
    body = {
        "tools": [t["function"] | {"input_schema": t["function"]["parameters"]} for t in request.get("tools", ())],
        "tool_choice": choice
        | {"type": choice["type"].replace("required", "any")}
        | {"disable_parallel_tool_use": not request.get("parallel_tool_calls", True)},
        "stop_sequences": [stop] if isinstance(stop, str) else stop,
    }
    if form := request.get("response_format"):
        schema = form.get("json_schema", {"schema": {"type": "object"}})["schema"]
        body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    reply = await graph.message(stream=stream, **body)
    reply = messages.check_stream(reply) if stream else reply
    texts = ["".join(t for kind, t in messages.said(reply) if kind == wanted) for wanted in ("thinking", "text")]
    calls = [(b["id"], b["name"], json.dumps(b["input"])) for b in reply["content"] if b["type"] == "tool_use"]
    endings = {"end_turn": "stop", "stop_sequence": "stop", "tool_use": "tool_calls", "max_tokens": "length"}
    return parsed(*texts, calls, endings[reply["stop_reason"]])


@pytest.mark.parametrize("case", OUTPUTS, ids=lambda case: case["id"])
async def test_output_cases(models, case):
    model = models(case["family"])
    graph = LocalGraph(model)
    prepare = graph.pipeline.prepare

    async def prepare_with_start(request):
        prompt = await prepare(request)
        prompt.start = "reasoning" if case["starts_in_reasoning"] else "either"
        return prompt

    async def play(_):
        token_ids, finish = played(case, model)
        for count, token in enumerate(token_ids, start=1):
            yield Step(0, [token], finish if count == len(token_ids) else None)

    graph.pipeline.prepare, graph.engine._play = prepare_with_start, play
    texts = set()
    for ask in (chat, respond, message):
        for stream in (False, True):
            reply = await ask(graph, case["request"], stream)
            texts.add((reply["reasoning"], reply["content"]))
            if ask is message:  # It has call ids of its own.
                for call, wanted in zip(reply["tool_calls"], case["expect"]["tool_calls"], strict=False):
                    call["id"] = wanted.get("id", call["id"])
            check_parse(case, reply)
    assert len(texts) == 1


async def test_every_template_takes_a_tool_loop_from_every_api(published):
    """With what coding agents add: text beside a result, and a late system turn."""
    graph = LocalGraph(published[1])
    said = [("system", "Be brief."), ("user", "Tides?")], [("user", "Go on."), ("system", "It is noon.")]
    before, after = ([{"role": role, "content": text} for role, text in turns] for turns in said)
    call = {"name": "get_tide", "arguments": '{"port": "Cork"}'}
    chat_turns = [
        {"role": "assistant", "reasoning": "Look it up.", "tool_calls": [{"id": "c1", "function": call}]},
        {"role": "tool", "tool_call_id": "c1", "name": "get_tide", "content": "12:10"},
    ]
    items = [
        {"type": "reasoning", "content": [{"text": "Look it up."}]},
        {"type": "function_call", "call_id": "c1"} | call,
        {"type": "function_call_output", "call_id": "c1", "output": "12:10"},
    ]
    use = {"type": "tool_use", "id": "c1", "name": "get_tide", "input": {"port": "Cork"}}
    turns = [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Look it up."}, use]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "12:10"}]},
    ]
    tool = {"name": "get_tide", "description": "Tides.", "parameters": PORT}
    for end in ([], after):
        await graph.chat(None, messages=before + chat_turns + end, tools=[{"function": tool}], max_tokens=1)
        await graph.respond(before + items + end, tools=[tool], max_output_tokens=1)
        await graph.message(before + turns + end, tools=[tool | {"input_schema": PORT}], max_tokens=0)
        first, *others = [prompt.sequences[0].prompt_ids for prompt in graph.prompts[-3:]]
        assert others == [first, first]
        for text in ["Cork", "12:10", *(turn["content"] for turn in before + end)]:
            assert text in graph.last_prompt()


ASK, GO_ON = ({"role": "user", "content": text} for text in ("Tides?", "Go on."))
CALL = {"type": "function_call", "call_id": "c1", "name": "get_tide", "arguments": '{"po'}
RESULT = {"type": "function_call_output", "call_id": "c1", "output": "12:10"}


async def test_every_template_survives_an_untidy_history(published):
    graph = LocalGraph(published[1])
    for items in [
        [ASK, CALL, GO_ON],
        [ASK, {"role": "assistant", "content": ""}, GO_ON],
        [{"role": "developer", "content": "Be brief."}, {"role": "assistant", "content": "Hello."}, ASK],
        [ASK, CALL, {"role": "developer", "content": "It is noon."}, RESULT],
        [ASK, CALL, CALL | {"call_id": "c2"}, RESULT, GO_ON, RESULT | {"call_id": "c2", "output": "11:40"}],
    ]:
        await graph.respond(items, tools=[{"name": "get_tide", "parameters": PORT}], max_output_tokens=1)
        assert [item for item in items if item.get("content", item.get("output", "")) not in graph.last_prompt()] == []
