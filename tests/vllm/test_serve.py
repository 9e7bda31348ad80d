"""`baton serve MODEL --engine vllm` on real weights, through the loss of its engine. The tests run in order."""

import asyncio
import json
import signal

import jsonschema
import openai
import psutil
import pytest

from tests.support.local import LocalGraph
from tests.support.models import SMOL, load
from tests.support.server import Server
from tests.support.vllm import EXACT, engine_cores

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

POEM = "Write a poem about the sea."
LOG = {"type": "array", "items": {"enum": ["ebb", "flood"]}, "minItems": 20, "maxItems": 20}
SCHEMA = {"type": "object", "properties": {"log": LOG}, "required": ["log"]}


@pytest.fixture(scope="module")
def server():
    flags = [word for key, value in EXACT.items() for word in ("--engine-arg", f"{key}={json.dumps(value)}")]
    with Server.baton(SMOL, "--engine", "vllm", *flags) as server:
        server.wait_until_ready(600)
        yield server


@pytest.fixture
async def ask(server):
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=600) as client:
        yield lambda text, **fields: client.chat.completions.create(
            model=SMOL, messages=[{"role": "user", "content": text}], temperature=0, **fields
        )


async def pieces(chunks):
    async for chunk in chunks:
        delta = chunk.choices[0].delta
        if piece := delta.tool_calls[0].function.arguments if delta.tool_calls else delta.content:
            yield piece


async def joined(stream):
    return "".join([piece async for piece in stream])


async def test_greedy_tokens_and_their_scores_are_the_transformers_engines(ask):
    questions = ["What is the capital of France?", POEM, "Explain tides. " * 50, "你好"]
    fields = {"max_tokens": 30, "logprobs": True, "top_logprobs": 2}
    graph = LocalGraph(load(SMOL, "transformers"))
    try:
        replies = await asyncio.gather(
            *(graph.chat(question, temperature=0, return_token_ids=True, **fields) for question in questions)
        )
    finally:
        graph.engine.close()
    for question, reply in zip(questions, replies, strict=True):
        [ours] = (await ask(question, extra_body={"return_token_ids": True}, **fields)).to_dict()["choices"]
        [theirs] = reply["choices"]
        assert [ours[key] for key in ("token_ids", "message", "finish_reason")] == [
            theirs[key] for key in ("token_ids", "message", "finish_reason")
        ]
        scores = [
            [top["logprob"] for e in c["logprobs"]["content"] for top in e["top_logprobs"]] for c in (ours, theirs)
        ]
        assert scores[0] == pytest.approx(scores[1], abs=0.02)
    assert "Paris" in replies[0]["choices"][0]["message"]["content"]


async def test_text_and_a_constrained_call_outlive_a_sigkill_of_the_engine(server, ask):
    async def start_both():
        tools = [{"type": "function", "function": {"name": "write_log", "parameters": SCHEMA}}]
        call = ask("Log the tides.", tools=tools, tool_choice="required", parallel_tool_calls=False, stream=True)
        return [pieces(chunks) for chunks in await asyncio.gather(ask(POEM, max_tokens=100, stream=True), call)]

    undisturbed = [await joined(stream) for stream in await start_both()]
    jsonschema.validate(json.loads(undisturbed[1]), SCHEMA)

    [replica] = server.replicas("Generate")
    [core] = engine_cores(replica)
    streams = await start_both()
    begun = ["".join([await anext(stream) for _ in range(6)]) for stream in streams]
    core.kill()
    assert [start + await joined(rest) for start, rest in zip(begun, streams, strict=True)] == undisturbed
    assert server.replica_logs("Postprocess").count("A reply goes on elsewhere") == 2
    assert replica not in server.processes()


def test_the_log_has_vllms_throughput_and_no_warning_of_a_deprecated_call(server):
    server.wait_for(lambda: "Avg generation throughput" in server.replica_logs("Generate"), 30)
    assert "will be removed" not in server.replica_logs("Generate")


async def test_sigterm_lets_a_reply_finish_and_leaves_no_process(server, ask):
    assert engine_cores(psutil.Process(server.process.pid))
    server.processes()
    chunks = await ask(POEM, max_tokens=40, stream=True, stream_options={"include_usage": True})
    server.process.send_signal(signal.SIGTERM)
    assert [chunk async for chunk in chunks][-1].usage.completion_tokens == 40
    assert server.process.wait(120) == 0
    psutil.wait_procs(server.processes(), timeout=5)
    assert server.processes() == []
