"""What a request tells the routers."""

import asyncio

import pytest

from deployments.contracts.calls import DetokenizeRequest
from deployments.contracts.errors import EngineDead
from deployments.contracts.prompt import Prompt, Sequence
from deployments.contracts.steps import Accepted, Step
from deployments.contracts.token_ids import pack_ids
from deployments.postprocess.reply import Reply
from deployments.routing.block_hashes import hash_blocks, hash_text
from serve_app.api.chat.reader import read_chat
from serve_app.pipeline.preprocess import conversation_key
from tests.support.local import LocalGraph, until
from tests.support.models import load

TURNS = [{"role": "user", "content": "ebb and flow " * 40}]
BODIES = {
    "/v1/chat/completions": {"messages": TURNS, "max_tokens": 1},
    "/v1/completions": {"prompt": TURNS[0]["content"], "max_tokens": 1},
    "/v1/responses": {"input": TURNS, "max_output_tokens": 16, "store": False},
    "/v1/messages": {"messages": TURNS, "max_tokens": 1},
}


@pytest.fixture
def graph():
    return LocalGraph(load())


async def affinity(graph, path="/v1/chat/completions", headers=None, **fields):
    response = await graph.http.post(path, json=BODIES[path] | fields, headers=headers)
    assert response.status_code == 200, response.text
    return graph.prompts[-1].affinity


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("header", ["X-Claude-Code-Session-Id", "x-session-id", "session-id", "session_id"])
async def test_a_header_names_the_conversation(graph, path, header):
    assert (await affinity(graph, path)).hint is None
    assert (await affinity(graph, path, {header: "one"})).hint == hash_text("one")


@pytest.mark.parametrize("path", list(BODIES)[:3])
async def test_the_key_in_the_body_goes_before_a_header(graph, path):
    for key, hint in [("två 🌊", "två 🌊"), (None, "one"), ("", "one")]:
        assert (await affinity(graph, path, {"x-session-id": "one"}, prompt_cache_key=key)).hint == hash_text(hint)


async def test_block_hashes_follow_the_tokens_and_the_salt(graph):
    block_hashes = (await affinity(graph)).block_hashes
    [sequence] = graph.prompts[-1].sequences
    assert block_hashes == hash_blocks(sequence.prompt_ids, hash_text(graph.model.spec.name, None)) != b""
    assert (await affinity(graph, "/v1/messages")).block_hashes == block_hashes
    assert not set((await affinity(graph, cache_salt="mine")).block_hashes) & set(block_hashes)


def test_the_turns_of_a_conversation_have_one_key_for_preprocess():
    def key(*texts, **fields):
        roles = ["system", "user", "assistant", "user"]
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        return conversation_key(read_chat({"messages": messages} | fields).request("m"))

    long = "ebb " * 5000
    assert key("Be brief.", long) == key("Be brief.", long, "flow", "more")
    assert len({key("Be brief.", long), key("Be brief.", long + "!"), key("", long, prompt_cache_key="a")}) == 3
    assert conversation_key(DetokenizeRequest([1, 2])) is None


async def test_a_choice_that_outlives_the_first_is_resumed_as_a_retry():
    def generate(prompt, sink):
        calls.append((prompt, sink))
        return asyncio.Future()  # It only needs a `cancel`.

    calls = []
    sequences = [Sequence(choice=choice, packed_prompt=pack_ids([5]), max_tokens=9) for choice in (0, 1)]
    reply = Reply(load(), Prompt(model="m", sequences=sequences), lambda _: None)
    running = asyncio.create_task(reply.run(generate))
    await until(lambda: calls)
    sink = calls[0][1]
    sink.put(Accepted())
    sink.put(Step(0, [7], "stop"))
    sink.end(EngineDead("It died."))
    await until(lambda: len(calls) == 2)
    running.cancel()
    assert [(len(prompt.sequences), prompt.affinity.is_retry) for prompt, _ in calls] == [(2, False), (1, True)]
