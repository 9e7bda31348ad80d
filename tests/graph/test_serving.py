"""One real graph with several models, shared by all the tests here."""

import asyncio
import contextlib
import json
import re
from io import BytesIO
from pathlib import Path

import httpx2
import openai
import pytest
import torch
import yaml
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from tests.support.cases import REQUESTS, check_request
from tests.support.models import KIMI, REFERENCE_MODELS, SMOL, SMOL_VLM, has_reference, reference, write_script
from tests.support.server import Server
from tests.support.vision import image_block, image_part, input_image, photograph, user

ONE_TILE = {"do_image_splitting": False}
MODELS = [
    {"source": SMOL, "name": "real", "engine": "transformers", "engine_args": {"dtype": "float32"}},
    {"source": SMOL, "name": "one-slot", "engine": "transformers", "engine_args": {"max_num_seqs": 1}},
    {"source": SMOL, "name": "replay", "engine": "replay", "engine_args": {"step_ms": 5}},
    {"source": SMOL_VLM, "name": "seeing", "engine": "transformers", "engine_args": {"mm_processor_kwargs": ONE_TILE}},
]
PORT = {"type": "object", "properties": {"port": {"enum": ["Brest", "Cork"]}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "get-tide", "description": "Tide times.", "parameters": PORT}}]
KIMI_CALL = (
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.get-tide:%d<|tool_call_argument_begin|>"
    '{"port":  "%s"}<|tool_call_end|><|tool_calls_section_end|>'
)
KIMI_SCRIPT = [
    {"when": "Both ports?", "output": "Brest first.</think>Looking." + KIMI_CALL % (0, "Brest")},
    {"when": "functions.get-tide:0\n11:40", "output": "Now Cork.</think>" + KIMI_CALL % (1, "Cork")},
    {"when": "functions.get-tide:1\n12:10", "output": "Done.</think>11:40 and 12:10."},
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = tmp_path_factory.mktemp("graph") / "config.yaml"
    models = list(MODELS)
    if has_reference(REFERENCE_MODELS / KIMI):
        script = write_script(config.with_name("script.jsonl"), KIMI_SCRIPT)
        models.append(
            {
                "source": str(REFERENCE_MODELS / KIMI),
                "name": "kimi",
                "engine": "replay",
                "engine_args": {"script": script},
            }
        )
    app = {"name": "baton", "import_path": "serve_app:build_app", "args": {"models": models}}
    config.write_text(yaml.safe_dump({"applications": [app]}))
    with Server.baton("--config", config) as server:
        server.wait_until_ready()
        yield server


@pytest.fixture
async def http(server):
    async with httpx2.AsyncClient(base_url=server.url, timeout=120, trust_env=False) as http:
        yield http


@pytest.fixture
def client(server, http):
    return openai.AsyncOpenAI(
        base_url=f"{server.url}/v1", api_key="none", http_client=http, max_retries=0, _strict_response_validation=True
    )


def ask(client, model, text="Hello", **fields):
    return client.chat.completions.create(model=model, messages=[{"role": "user", "content": text}], **fields)


async def streamed_text(stream):
    return "".join([chunk.choices[0].delta.content or "" async for chunk in await stream])


async def test_greedy_output_equals_transformers_generate(client):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    questions = ["What is the capital of France?", "Write a poem about the sea.", "Explain tides. " * 50, "你好"]
    expected = []
    for question in questions:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**inputs, do_sample=False, max_new_tokens=40)
        expected.append(output[0, inputs["input_ids"].shape[1] :].tolist())
    fields = {"temperature": 0, "max_tokens": 40, "extra_body": {"return_token_ids": True}}
    replies = await asyncio.gather(*(ask(client, "real", question, **fields) for question in questions))
    assert [reply.choices[0].token_ids for reply in replies] == expected
    assert [reply.choices[0].message.content for reply in replies] == tokenizer.batch_decode(expected, True)
    assert replies[0].choices[0].finish_reason == "stop"
    assert (
        await streamed_text(ask(client, "real", questions[0], stream=True, **fields))
        == replies[0].choices[0].message.content
    )


async def test_a_picture_gets_what_generate_says_on_each_api_and_through_a_kill(server, client, http):
    photo, question, processor = (
        photograph(),
        "Describe the picture.",
        AutoProcessor.from_pretrained(SMOL_VLM, **ONE_TILE),
    )
    text = processor.apply_chat_template([user({"type": "image"}, question)], add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(BytesIO(photo))], return_tensors="pt")
    network = AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32)
    token_ids = network.generate(**inputs, do_sample=False, max_new_tokens=40, min_new_tokens=40)[0, -40:].tolist()
    expected, fields = processor.decode(token_ids), {"model": "seeing", "temperature": 0, "min_tokens": 40}

    body = {"input": [user(input_image(photo), question)], "max_output_tokens": 40}
    assert (await http.post("/v1/responses", json=fields | body)).json()["output"][0]["content"][0]["text"] == expected
    body = {"messages": [user(image_block(photo), question)], "max_tokens": 40}
    assert (await http.post("/v1/messages", json=fields | body)).json()["content"][0]["text"] == expected

    [replica], streamed = server.replicas("Generate-seeing"), []
    async for chunk in await client.chat.completions.create(
        model="seeing",
        messages=[user(image_part(photo), question)],
        max_tokens=40,
        stream=True,
        extra_body=fields | {"return_token_ids": True},
    ):
        if (new := getattr(chunk.choices[0], "token_ids", None) or []) and not streamed:
            replica.kill()
        streamed += new
    assert (streamed, server.replicas("Generate-seeing") != [replica]) == (token_ids, True)


async def test_a_two_round_kimi_tool_loop(client):
    reference(KIMI)
    messages, seen, turns = [{"role": "user", "content": "Both ports?"}], [], []
    for result in ("11:40", "12:10", None):
        reply = await client.chat.completions.create(
            model="kimi", messages=messages, tools=TOOLS, extra_body={"return_token_ids": True}
        )
        [choice] = reply.choices
        assert reply.prompt_token_ids[: len(seen)] == seen  # Each prompt extends the last turn, token for token.
        seen = reply.prompt_token_ids + choice.token_ids
        calls = choice.message.tool_calls or []
        turns.append(
            (choice.message.reasoning, choice.message.content, [call.id for call in calls], choice.finish_reason)
        )
        messages += [choice.message, *({"role": "tool", "tool_call_id": call.id, "content": result} for call in calls)]
    assert turns == [
        ("Brest first.", "Looking.", ["functions.get-tide:0"], "tool_calls"),
        ("Now Cork.", None, ["functions.get-tide:1"], "tool_calls"),
        ("Done.", "11:40 and 12:10.", [], "stop"),
    ]


async def test_real_weights_obey_a_forced_call_and_a_schema(client):
    named = {"type": "function", "function": {"name": "get-tide"}}
    reply = await ask(client, "real", tools=TOOLS, tool_choice=named, seed=1, max_tokens=150)
    [call] = reply.choices[0].message.tool_calls
    assert json.loads(call.function.arguments) in ({"port": "Brest"}, {"port": "Cork"})
    form = {"type": "json_schema", "json_schema": {"name": "port", "schema": PORT}}
    text = await streamed_text(ask(client, "real", response_format=form, seed=1, max_tokens=150, stream=True))
    assert json.loads(text) in ({"port": "Brest"}, {"port": "Cork"})
    with pytest.raises(openai.BadRequestError, match="cannot be compiled"):
        await ask(client, "real", stream=True, extra_body={"structured_outputs": {"regex": "("}})


async def test_real_weights_on_the_responses_api(client):
    fields = {"model": "real", "temperature": 0, "max_output_tokens": 150}
    async with client.responses.stream(input="What is the capital of France?", top_logprobs=2, **fields) as stream:
        first = await stream.get_final_response()
    assert "Paris" in first.output_text
    assert "".join(entry.token for entry in first.output[0].content[0].logprobs) == first.output_text
    fields |= {"previous_response_id": first.id}
    form = {"format": {"type": "json_schema", "name": "port", "schema": PORT}}
    second = await client.responses.create(input="Name a port.", text=form, **fields)
    assert json.loads(second.output_text) in ({"port": "Brest"}, {"port": "Cork"})
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
    tool = {"type": "function", **TOOLS[0]["function"]}
    third = await client.responses.create(input="Brest?", tools=[tool], tool_choice="required", **fields)
    assert json.loads(third.output[0].arguments) in ({"port": "Brest"}, {"port": "Cork"})


async def test_a_call_that_misses_its_schema_is_delivered_and_logged(server, client):
    reference(KIMI)
    tools = [{"type": "function", "function": {"name": "get-tide", "parameters": PORT | {"required": ["day"]}}}]
    assert (await ask(client, "kimi", "Both ports?", tools=tools)).choices[0].finish_reason == "tool_calls"
    logs = Path(re.search(r"Its logs are in (\S+)", server.log)[1]) / "serve"
    wanted = "A call of 'get-tide' by the model 'kimi' missed: schema_miss 'required'"
    server.wait_for(lambda: any(wanted in file.read_text() for file in logs.glob("*Postprocess*")), timeout=20)


async def test_usage_counts_cached_tokens(client):
    first, second = [await ask(client, "real", max_tokens=1, extra_body={"cache_salt": "usage"}) for _ in range(2)]
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert second.usage.prompt_tokens_details.cached_tokens == second.usage.prompt_tokens - 1


async def test_request_cases(http):
    for case in REQUESTS:
        if case["id"] != "chat-prompt-instead-of-messages":  # It names no model, and here there are several.
            await check_request(http, case, "real")


async def test_the_small_routes(http):
    assert (await http.get("/health")).status_code == 200
    assert [model["id"] for model in (await http.get("/v1/models")).json()["data"]][:3] == [
        "real",
        "one-slot",
        "replay",
    ]
    tokens = (await http.post("/tokenize", json={"model": "real", "prompt": "ebb"})).json()["tokens"]
    assert (await http.post("/detokenize", json={"model": "real", "tokens": tokens})).json() == {"prompt": "ebb"}
    assert "`model` is required" in (await http.post("/tokenize", json={"prompt": "ebb"})).json()["error"]["message"]


def test_the_stages_are_separate_processes_behind_haproxy(server):
    for stage in ("Ingress", "Preprocess", "Postprocess"):
        [replica] = server.replicas(stage)
        assert not any("libtorch" in region.path for region in replica.memory_maps())
    assert len(server.replicas("Generate-")) >= 3
    listening = {
        c.laddr
        for p in server.processes()
        if p.name() == "haproxy"
        for c in p.net_connections()
        if c.status == "LISTEN"
    }
    assert listening == {("127.0.0.1", server.port)}


@pytest.mark.parametrize("stream", [True, False])
async def test_a_disconnect_frees_the_slot(server, client, stream):
    """The first request would hold the model's only slot for minutes."""
    body = json.dumps({"model": "one-slot", "prompt": "a", "stream": stream, "max_tokens": 8000, "ignore_eos": True})
    _, hog = await asyncio.open_connection("127.0.0.1", server.port)
    hog.write(f"POST /v1/completions HTTP/1.1\r\nHost: baton\r\nContent-Length: {len(body)}\r\n\r\n".encode())
    await asyncio.sleep(0.1)  # A body that follows its headers takes another way through HAProxy.
    hog.write(body.encode())
    await asyncio.sleep(1)
    waiting = asyncio.create_task(ask(client, "one-slot", max_tokens=1))
    await asyncio.sleep(1.5)
    assert not waiting.done()
    hog.close()
    assert (await asyncio.wait_for(waiting, 10)).usage.completion_tokens == 1


async def test_streams_lose_nothing_when_their_carriers_disconnect(client):
    expected = (await ask(client, "replay", max_tokens=150)).choices[0].message.content

    async def leave_after(seconds):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(streamed_text(ask(client, "replay", stream=True, max_tokens=8000)), seconds)

    async def stay():
        await asyncio.sleep(0.2)
        return await streamed_text(ask(client, "replay", stream=True, max_tokens=150))

    for _ in range(3):
        results = await asyncio.gather(*(leave_after(0.3 + 0.05 * i) for i in range(12)), *(stay() for _ in range(12)))
        assert results[12:] == [expected] * 12


async def test_choices_that_stop_on_strings(client):
    replies = await asyncio.gather(*(ask(client, "replay", n=3, stop="boats") for _ in range(8)))
    assert {choice.finish_reason for reply in replies for choice in reply.choices} == {"stop"}
    assert len({choice.message.content for reply in replies for choice in reply.choices}) == 1


async def test_a_huge_prompt_holds_up_no_other_request(client):
    huge = asyncio.create_task(ask(client, "replay", "ebb and flow " * 400_000))
    answered = 0
    while not huge.done():
        await ask(client, "replay", max_tokens=1)
        answered += 1
    with pytest.raises(openai.BadRequestError, match="prompt is too long"):
        huge.result()
    assert answered > 10
