"""Responses over a real WebSocket, served by uvicorn as in an Ingress replica."""

import asyncio
import json
from contextlib import AsyncExitStack

import pytest
import uvicorn
from openai import AsyncOpenAI
from uvicorn.config import WS_PROTOCOLS
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus

from deployments.runtime.memory import STATS
from serve_app.http import sockets
from serve_app.ingress.socket_protocol import use_own_protocol
from tests.support.local import LocalGraph, until
from tests.support.responses import TERMINAL, check_stream
from tests.support.scripted import scripted_model


@pytest.fixture
async def serve(monkeypatch):
    monkeypatch.setitem(WS_PROTOCOLS, "auto", WS_PROTOCOLS["auto"])
    async with AsyncExitStack() as stack:

        async def start(step_ms=0, **settings):
            graph = await stack.enter_async_context(LocalGraph(scripted_model(step_ms=step_ms), **settings))
            use_own_protocol(graph.services.active_requests.close_sockets)
            graph.server = uvicorn.Server(uvicorn.Config(graph.app, "127.0.0.1", 0, log_config=None, lifespan="off"))
            serving = asyncio.create_task(graph.server.serve())
            stack.push_async_callback(asyncio.wait_for, serving, 10)
            stack.callback(setattr, graph.server, "should_exit", True)
            await until(lambda: graph.server.started)
            graph.host = f"127.0.0.1:{graph.server.servers[0].sockets[0].getsockname()[1]}"
            graph.socket = lambda **options: connect(f"ws://{graph.host}/v1/responses", proxy=None, **options)
            return graph

        yield start


async def send(socket, input="hello", **fields):
    await socket.send(json.dumps({"type": "response.create", "input": input, "store": False} | fields))


async def reply(socket):
    events = [json.loads(await socket.recv())]
    while events[-1]["type"] not in TERMINAL and "status" not in events[-1]:
        events.append(json.loads(await socket.recv()))
    return events


async def ask(socket, input="hello", **fields):
    await send(socket, input, **fields)
    return await reply(socket)


@pytest.mark.parametrize("stores", [(False, False, False), (True, False, True), (False, True, True)])
async def test_a_turn_sends_only_its_new_items(serve, sqlite, stores):
    graph, previous, prompt = await serve(store=sqlite), None, ""
    async with graph.socket() as socket:
        for store in stores:
            previous = check_stream(await ask(socket, store=store, previous_response_id=previous))["id"]
            assert graph.last_prompt().startswith(prompt)
            prompt = graph.last_prompt() + "<think>A greeting.</think>Ahoy, 🌊 sailor."
    assert prompt.count("Ahoy") == 3
    if stores[-1]:
        assert len((await graph.get(f"/v1/responses/{previous}/input_items"))["data"]) == 7


async def test_the_sdk_holds_a_conversation(serve):
    graph = await serve(keys=["secret"])
    client = AsyncOpenAI(base_url=f"http://{graph.host}/v1", api_key="secret")
    async with client.responses.connect(websocket_connection_options={"proxy": None}) as connection:
        await connection.response.create(model="m", input="hello")
        async for event in connection:
            if event.type == "response.completed":
                break
    assert event.response.output_text == "Ahoy, 🌊 sailor."


async def test_only_its_own_connection_knows_a_lanes_last_response(serve):
    graph = await serve()
    async with graph.socket() as socket, graph.socket() as other:
        first = check_stream(await ask(socket))["id"]
        fork = await ask(socket, previous_response_id=first, stream_id="fork")
        assert {event["stream_id"] for event in fork} == {"fork"}
        second = check_stream(await ask(socket, previous_response_id=first))["id"]
        for asker, unknown in ((socket, first), (other, second)):
            [error] = await ask(asker, previous_response_id=unknown)
            assert (error["status"], error["error"]["code"]) == (400, "previous_response_not_found")
        assert STATS["socket_responses"].bytes > 0
    await until(lambda: STATS["socket_responses"].bytes == 0)


async def test_a_lanes_turns_run_in_order_and_their_number_is_limited(serve, monkeypatch):
    monkeypatch.setattr(sockets, "MAX_TURNS", 2)
    graph = await serve(step_ms=5)
    async with graph.socket() as socket:
        for number in "123":
            await send(socket, metadata={"number": number})
        events = [event for _ in range(3) for event in await reply(socket)]
    assert [event["status"] for event in events if "status" in event] == [429]
    ends = [event for event in events if event["type"] in ("response.created", "response.completed")]
    assert [event["response"]["metadata"]["number"] for event in ends] == list("1122")


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ("{", "not a JSON object"),
        (b"\xff", "not a JSON object"),
        ('{"type": "response.dance"}', "not supported"),
        ('{"type": "response.create", "input": 5}', "`input`"),
        ('{"type": "response.create", "input": "a", "background": true}', "`background`"),
        ('{"type": "response.steer", "input": "a", "previous_response_id": "resp_1"}', "Steering"),
    ],
)
async def test_a_wrong_message_gets_an_error_and_the_connection_goes_on(serve, message, words):
    async with (await serve()).socket() as socket:
        await socket.send(message)
        assert words in json.loads(await socket.recv())["error"]["message"]
        assert check_stream(await ask(socket))["status"] == "completed"


@pytest.mark.parametrize(
    ("settings", "options", "status"),
    [
        ({"keys": ["secret"]}, {}, 401),
        ({"keys": ["secret"]}, {"additional_headers": {"authorization": "Bearer wrong"}}, 401),
        ({}, {"origin": "https://other.invalid"}, 403),
    ],
)
async def test_a_connection_needs_a_key_and_the_right_origin(serve, settings, options, status):
    with pytest.raises(InvalidStatus) as refusal:
        await (await serve(**settings)).socket(**options)
    assert refusal.value.response.status_code == status


async def test_each_turn_counts_against_the_limits_and_a_disconnect_frees_the_engine(serve):
    graph = await serve(step_ms=20, keys=["team=secret"], key_limits={"team": 1}, max_requests=2)
    key = {"additional_headers": {"x-api-key": "secret"}}
    async with graph.socket(**key) as socket, graph.socket(**key) as other:
        with pytest.raises(InvalidStatus, match="503"):
            await graph.socket(**key)
        await send(socket, "Sing.")
        await socket.recv()
        [error] = await ask(other)
        assert (error["status"], error["headers"]) == (429, {"retry-after": "1"})
        await socket.close()
        await until(lambda: graph.engine.running() == 0, 2)
        assert check_stream(await ask(other))["status"] == "completed"


@pytest.mark.parametrize("by_server", [False, True])
async def test_draining_lets_a_turn_finish_and_then_closes(serve, by_server):
    graph = await serve(step_ms=30)
    async with graph.socket() as busy, graph.socket() as idle:
        await send(busy)
        await until(graph.engine.running)
        graph.server.should_exit = by_server
        draining = asyncio.create_task(asyncio.sleep(0) if by_server else graph.services.active_requests.drain())
        await idle.wait_closed()
        assert check_stream(await reply(busy))["status"] == "completed"
        with pytest.raises(ConnectionClosed):
            await busy.recv()
        assert (busy.close_code, idle.close_code) == (1012, 1012)
    await draining


async def test_an_idle_connection_is_closed(serve, monkeypatch):
    monkeypatch.setattr(sockets, "IDLE_S", 0.05)
    monkeypatch.setattr(sockets, "CHECK_S", 0.05)
    async with (await serve()).socket() as socket:
        await socket.wait_closed()
    assert socket.close_code == 1000
