"""Images in stored responses, conversations and background runs, on SQLite and on PostgreSQL."""

from contextlib import AsyncExitStack

import pytest
from mcp.server.mcpserver import Image, MCPServer
from sqlalchemy import text

from serve_app.runs import manager
from tests.runs.test_take_over import saved as has_saved
from tests.support.harbour import serving
from tests.support.local import LocalGraph
from tests.support.models import write_script
from tests.support.responses import said
from tests.support.scripted import call
from tests.support.stores import cut_off, row_counts, settled, stored_bytes
from tests.support.vision import data_url, input_image, picture, saved, seeing_model, user

ONE, TWO = saved(picture(1)), saved(picture(2))
SIZE = len(data_url(ONE))


@pytest.fixture
async def replica(store, monkeypatch):
    monkeypatch.setattr(manager, "SWEEP_S", 0.05)
    monkeypatch.setattr(manager, "LEASE_S", 1.0)
    async with AsyncExitStack() as stack:

        async def start(engine_args=(), **settings):
            return await stack.enter_async_context(
                LocalGraph(seeing_model(**dict(engine_args)), store=store, **settings)
            )

        yield start


def keys(graph):
    return [image.key for image in graph.prompts[-1].images]


async def test_a_chain_goes_on_with_its_images_on_another_replica(replica):
    one, other = await replica(), await replica()
    parts = [input_image(ONE, detail="low"), {"type": "input_text", "text": "hello"}, input_image(TWO, detail="high")]
    first = await one.respond([user(*parts)])
    second = await other.respond(previous_response_id=first["id"])
    assert (keys(other), len(keys(one))) == (keys(one), 2)
    listed = await other.get(f"/v1/responses/{second['id']}/input_items", order="asc")
    assert listed["data"][0]["content"] == parts
    await one.respond([{"id": listed["data"][0]["id"]}])
    assert keys(other) == keys(one)


async def test_an_image_is_stored_once_and_deleted_with_its_last_user(replica):
    graph, history = await replica(), []
    conversation = await graph.post("/v1/conversations", items=[user(input_image(ONE))])
    responses = [await graph.respond([user(input_image(ONE), "hello")], conversation=conversation["id"])]
    for number in range(10):
        history += [user(f"Again {number}.", input_image(ONE), "hello")]
        responses.append(await graph.respond(history))
    assert SIZE < await stored_bytes(graph) < 1.5 * SIZE
    for response in responses:
        await graph.http.delete(f"/v1/responses/{response['id']}")
    items = (await graph.get(path := f"/v1/conversations/{conversation['id']}/items", order="asc"))["data"]
    assert items[1]["content"][0] == items[0]["content"][0] == input_image(ONE, detail="auto")
    await graph.http.delete(f"{path}/{items[0]['id']}")
    assert await graph.get(f"{path}/{items[1]['id']}") == items[1]
    await graph.http.delete(path.removesuffix("/items"))
    assert await row_counts(graph) == {}


async def test_a_release_that_knows_no_files_finds_a_notice_in_a_conversation(replica):
    graph = await replica()
    await graph.post("/v1/conversations", items=[user(input_image(ONE))])
    item = await graph.database.read(lambda connection: connection.scalar(text("SELECT item FROM conversation_items")))
    assert b'{"type":"input_text","text":"[An image was left out here' in bytes(item)


async def test_a_background_run_is_taken_over_with_its_images(replica):
    one, other, turns = await replica({"step_ms": 4}), await replica(), [user(input_image(ONE), "Sing.")]
    response_id = (await one.respond(turns, background=True))["id"]
    await has_saved(one, 20)
    with cut_off(one):
        response = await settled(other, response_id)
    assert (keys(other), len(other.prompts[-1].pixels)) == (keys(one), 1)
    assert other.prompts[-1].sequences[0].generated_ids
    assert said(response) == said(await other.respond(turns))


async def test_the_model_sees_what_a_tool_on_the_server_returns(replica, tmp_path):
    server = MCPServer("lookout", log_level="CRITICAL")
    server.tool("look", structured_output=False)(lambda: ["The bay:", Image(data=ONE, format="png")])
    lines = [{"when": "Look.", "output": call("lookout__look")}, {"when": "The bay:", "output": "Fog. " * 200}]
    engine_args = {"script": write_script(tmp_path / "script.jsonl", lines), "step_ms": 2}
    with serving(server.streamable_http_app()) as url:
        one, other = [await replica(engine_args, mcp_servers={"lookout": {"url": f"{url}/mcp"}}) for _ in range(2)]
        tools = [{"type": "mcp", "server_label": "lookout", "require_approval": "never"}]
        response_id = (await one.respond("Look.", tools=tools, background=True))["id"]
        await has_saved(one, 80)
        with cut_off(one):
            response = await settled(other, response_id)
    assert (response["status"], response["output"][1]["output"]) == ("completed", "The bay:\n[An image]")
    assert (keys(other), len(keys(one))) == (keys(one), 1)
