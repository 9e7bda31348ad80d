"""Running responses: following, cancelling and taking them over."""

import asyncio

import pytest
from sqlalchemy import update

from serve_app.runs import manager
from serve_app.store import runs, tables
from tests.support.local import until
from tests.support.responses import check_stream, said
from tests.support.scripted import PORT
from tests.support.stores import cut_off, row_counts, settled

TOOLS = [{"type": "function", "name": "get_tide", "parameters": PORT}, {"type": "custom", "name": "apply_patch"}]
SONG = {"input": "Sing.", "tools": TOOLS, "top_logprobs": 1}


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr(manager, "LEASE_S", 1.0)


def held(graph):
    return list(graph.state.manager._leases.leased.values())


async def saved(graph, tokens):
    """Wait until the replica's run has stored at least so many tokens."""
    await until(lambda: held(graph) and held(graph)[0].run.token_count >= tokens)
    position = held(graph)[0].run._position
    await until(lambda: held(graph)[0].run._position > position and not held(graph)[0].unsaved)


async def test_any_replica_replays_a_background_response_and_follows_it(replica):
    one, other = await replica(step_ms=1), await replica()
    queued = await one.respond(**SONG, background=True)
    assert (queued["status"], queued["output"]) == ("queued", [])
    path = f"/v1/responses/{queued['id']}"
    events, late = await asyncio.gather(other.get(path, stream=True), other.get(path, stream=True, starting_after=40))
    assert [event["type"] for event in events[:3]] == ["response.created", "response.queued", "response.in_progress"]
    assert check_stream(events) == await other.get(path)
    assert late == events[41:]
    for after in (0, 1, 2, 3, 57, len(events) - 2, len(events) - 1, len(events) + 5):
        assert await one.get(path, stream=True, starting_after=after) == events[after + 1 :]
    assert (await other.post(f"{path}/cancel"))["status"] == "completed"
    assert (await row_counts(one)).keys() == {"responses", "turns", "event_batches"}
    assert (await row_counts(one))["event_batches"] < len(events) / 5


@pytest.mark.parametrize("where", [0, 1], ids=["its own replica", "another"])
async def test_cancelling_frees_the_engine_and_is_final(replica, where):
    graphs = [await replica(step_ms=5), await replica()]
    path = f"/v1/responses/{(await graphs[0].respond('x', background=True))['id']}"
    following = asyncio.create_task(graphs[1].get(path, stream=True))
    await saved(graphs[0], 5)
    assert (await graphs[1].get(path))["status"] == "in_progress"
    assert "still running" in (await graphs[1].respond(previous_response_id=path[14:], status=400))["error"]["message"]
    cancelled, again = await asyncio.gather(*(graphs[where].post(f"{path}/cancel") for _ in range(2)))
    await until(lambda: not graphs[0].engine.running())
    assert (cancelled["status"], cancelled["output"][0]["status"]) == ("cancelled", "incomplete")
    assert cancelled == again == check_stream(await following) == await graphs[0].get(path)


async def test_deleting_a_running_response_stops_it_and_ends_its_streams(replica):
    one, other = await replica(step_ms=5), await replica()
    for background in (True, False):
        streaming = asyncio.create_task(one.respond("x", stream=True, background=background))
        await until(lambda: held(one) and held(one)[0].run.token_count)
        await asyncio.sleep(0.3)
        await other.openai().responses.delete(held(one)[0].run.id)
        assert [event["type"] for event in (await streaming)[-2:]] == ["error", "response.failed"]
        await until(lambda: not one.engine.running())
        assert await row_counts(other) == {}


async def test_a_foreground_stream_cannot_be_cancelled_and_is_saved_when_its_client_leaves(replica):
    graph = await replica(step_ms=5)
    streaming = asyncio.create_task(graph.respond("x", stream=True))
    await until(lambda: held(graph) and held(graph)[0].run.token_count)
    response_id = held(graph)[0].run.id
    await graph.post(f"/v1/responses/{response_id}/cancel", 400)
    await graph.get(f"/v1/responses/{response_id}", 400, stream=True)
    assert (await graph.get(f"/v1/responses/{response_id}"))["status"] == "in_progress"
    streaming.cancel()
    response = await settled(graph, response_id)
    assert response["status"] == "cancelled"
    assert said(response)[0][1]
    await until(lambda: not graph.engine.running())


@pytest.mark.parametrize("tokens", [20, 280, 520], ids=["in reasoning", "in text", "in a custom call"])
async def test_a_run_is_taken_over_and_its_old_holder_changes_nothing(replica, short_leases, tokens):
    one, other = await replica(step_ms=2), await replica()
    undisturbed = await other.respond(**SONG)
    path = f"/v1/responses/{(await one.respond(**SONG, background=True))['id']}"
    following = asyncio.create_task(other.get(path, stream=True))
    await saved(one, tokens)
    with cut_off(one):
        events = await following
    assert tokens <= len(other.prompts[-1].sequences[0].generated_ids) < undisturbed["usage"]["output_tokens"]
    response = check_stream(events)
    assert [item | {"id": ""} for item in response["output"]] == [item | {"id": ""} for item in undisturbed["output"]]
    assert response["usage"] == undisturbed["usage"]
    await until(lambda: not one.state.manager._tasks)
    assert await one.get(path, stream=True) == events


async def test_a_replica_that_stops_hands_its_runs_over_at_once(replica, monkeypatch):
    monkeypatch.setattr(manager, "LEASE_S", 3600)
    monkeypatch.setattr(manager, "MAX_TAKEOVERS", 0)
    one, other = await replica(step_ms=2), await replica()
    response_id = (await one.respond(**SONG, background=True))["id"]
    await saved(one, 20)
    await one.state.manager.close()
    await until(lambda: not one.engine.running())
    assert said(await settled(other, response_id)) == said(await other.respond(**SONG))


async def test_a_background_run_goes_on_after_its_engine_fails(replica):
    graph = await replica(step_ms=2)
    response_id = (await graph.respond(**SONG, background=True))["id"]
    await saved(graph, 20)
    graph.engine.close()
    await until(lambda: not graph.engine.running())
    graph.engine._closed = False
    response = check_stream(await graph.get(f"/v1/responses/{response_id}", stream=True))
    assert said(response) == said(await graph.respond(**SONG))


async def test_a_foreground_response_fails_once_its_replica_is_gone(replica, short_leases):
    one, other = await replica(step_ms=5), await replica()
    streaming = asyncio.create_task(one.respond("x", stream=True))
    await until(lambda: held(one))
    with cut_off(one):
        assert "is gone" in (await settled(other, held(one)[0].run.id))["error"]["message"]
    assert check_stream(await streaming)["status"] == "failed"


async def test_a_run_waits_for_a_server_with_its_model_but_not_for_ever(replica, monkeypatch):
    one, stranger = await replica(step_ms=5), await replica(name="another")
    response_id = (await one.respond("x", background=True))["id"]
    await saved(one, 5)
    await one.state.manager.close()
    await asyncio.sleep(0.3)
    assert (await stranger.get(f"/v1/responses/{response_id}"))["status"] == "in_progress"
    monkeypatch.setattr(manager, "ABANDONED_S", 0)
    response = check_stream(await stranger.get(f"/v1/responses/{response_id}", stream=True))
    assert "no longer served" in response["error"]["message"]


@pytest.mark.parametrize(
    "damage", [update(tables.runs).values(takeovers=5), update(tables.run_steps).values(steps=b"[")], ids=["", "steps"]
)
async def test_a_run_that_cannot_go_on_fails(replica, damage):
    one = await replica(step_ms=5)
    response_id = (await one.respond("x", background=True))["id"]
    await saved(one, 5)
    await one.state.manager.close()
    await one.database.write(lambda connection: connection.execute(damage))
    events = await (await replica()).get(f"/v1/responses/{response_id}", stream=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["response"]["status"] == "failed"


@pytest.mark.parametrize("background", [False, True])
async def test_no_terminal_event_is_sent_before_the_response_is_stored(replica, monkeypatch, background):
    graph = await replica()
    write, reached, allowed = graph.database.write, asyncio.Event(), asyncio.Event()

    async def slow(work, *arguments, **options):
        if work is runs.end:
            reached.set()
            await allowed.wait()
        return await write(work, *arguments, **options)

    monkeypatch.setattr(graph.database, "write", slow)
    sent = bytearray()

    async def spy(scope, receive, send):
        await graph.app(scope, receive, lambda message: sent.extend(message.get("body", b"")) or send(message))

    graph.http._transport.app = spy
    streaming = asyncio.create_task(graph.respond(stream=True, background=background))
    await reached.wait()
    await asyncio.sleep(0.3)
    assert b"response.created" in sent
    assert b"response.completed" not in sent
    allowed.set()
    assert check_stream(await streaming)["status"] == "completed"
