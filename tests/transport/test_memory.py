"""A call's prompt is freed when the call ends. In a reference cycle, it would wait for a rare full collection."""

import asyncio
import gc
from contextlib import suppress

import pytest

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.prompt import Sequence
from serve_app.api.chat.reader import read_chat
from tests.support.local import LocalGraph, until
from tests.support.scripted import PORT, scripted_model

TOOLS = [{"function": {"name": "get_tide", "parameters": PORT}}]


def sequences():
    return sum(type(found) is Sequence for found in gc.get_objects())


async def converse(graph, fields, batches):
    prompt = await graph.pipeline.prepare(read_chat({"prompt": "Both ports?", "tools": TOOLS} | fields).request("m"))
    with suppress(InvalidRequest):
        async with graph.pipeline.reply(prompt) as reply:
            while batches and await reply.take() is not None:
                batches -= 1


@pytest.mark.parametrize(
    ("fields", "batches"),
    [
        ({}, 1000),
        ({"n": 2, "stop": "Look"}, 1000),
        ({"prompt": "Unscripted"}, 5),
        ({"structured_outputs": {"regex": "(tide"}, "tools": []}, 1),
    ],
    ids=["finished", "stopped", "abandoned", "refused"],
)
async def test_no_stage_keeps_a_prompt_after_its_call(fields, batches):
    graph = LocalGraph(scripted_model(step_ms=1))
    gc.disable()
    try:
        before = sequences()
        await converse(graph, fields, batches)
        await until(lambda: graph.engine.running() == 0)
        await asyncio.sleep(0.05)
        assert sequences() <= before
    finally:
        gc.enable()
