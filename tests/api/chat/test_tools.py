"""Reasoning and calls on Chat's wire."""

import pytest

from tests.support.local import LocalGraph
from tests.support.models import load, write_script

TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "%s"}}\n</tool_call>'
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    lines = [
        {"when": "hello", "output": f"<think>Two ports.</think>Looking.\n{CALL % 'Cork'}\n{CALL % 'Brest'}"},
        {"when": "quiet", "output": CALL % "Cork"},
    ]
    return load(family="qwen3", engine_args={"script": write_script(tmp_path_factory.mktemp("s") / "script", lines)})


async def test_the_sdk_gathers_a_stream_into_the_whole_reply(model):
    client = LocalGraph(model).openai()
    whole = await client.chat.completions.create(model="m", messages=HELLO, tools=TOOLS, n=2)
    async with client.chat.completions.stream(model="m", messages=HELLO, tools=TOOLS, n=2) as stream:
        streamed = await stream.get_final_completion()
    ids = []
    for choice in (*whole.choices, *streamed.choices):
        message = choice.message
        assert (message.reasoning, message.content, choice.finish_reason) == ("Two ports.", "Looking.", "tool_calls")
        assert [call.function.arguments for call in message.tool_calls] == ['{"port": "Cork"}', '{"port": "Brest"}']
        ids += [call.id for call in message.tool_calls]
    assert ids[:4] == ids[4:]
    assert len(set(ids)) == 4
    assert 0 < whole.usage.completion_tokens_details.reasoning_tokens < whole.usage.completion_tokens


async def test_a_calls_first_delta_has_its_id_and_whole_name(model):
    _, first, *rest, _ = [
        chunk["choices"][0]["delta"] for chunk in await LocalGraph(model).chat("quiet", tools=TOOLS, stream=True)
    ]
    [call] = first["tool_calls"]
    assert call == {"index": 0, "id": call["id"], "type": "function", "function": {"name": "tide", "arguments": ""}}
    assert len(rest) > 1
    assert all(delta["tool_calls"][0].keys() == {"index", "function"} for delta in rest)
    assert (await LocalGraph(model).chat("quiet", tools=TOOLS))["choices"][0]["message"]["content"] is None


async def test_the_reasoning_field_is_a_setting(model):
    message = (await LocalGraph(model, reasoning_field="reasoning_content").chat())["choices"][0]["message"]
    assert (message["reasoning_content"], "reasoning" in message) == ("Two ports.", False)


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
async def test_past_reasoning_is_read_under_both_names(field):
    graph = LocalGraph(load(chat_template="{{ messages[0].reasoning_content }}"))
    tokens = (await graph.post("/tokenize", messages=[{"role": "assistant", "content": "", field: "ebb"}]))["tokens"]
    assert graph.model.tokenizer.decode(tokens) == "ebb"


@pytest.mark.parametrize("stream", [False, True])
async def test_include_reasoning_false_hides_it_everywhere(model, stream):
    reply = await LocalGraph(model).chat(include_reasoning=False, logprobs=True, return_token_ids=True, stream=stream)
    assert "Looking" in str(reply)
    assert not any(secret in str(reply) for secret in ("ports", "'reasoning'", "'token_ids'"))
