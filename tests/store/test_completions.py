"""Chat's `store: true`, through OpenAI's SDK."""

import openai
import pytest

from serve_app.store import completions
from tests.support.local import LocalGraph
from tests.support.scripted import PORT, scripted_model
from tests.support.stores import cut_off, row_counts, stored_bytes

KEYS = ["red=red", "blue=blue"]
HELLO = [{"role": "system", "content": [{"type": "text", "text": "Be brief."}]}, {"role": "user", "content": "hello"}]


async def test_a_completion_is_stored_listed_changed_and_deleted(replica):
    graph, other = await replica(keys=KEYS), await replica(keys=KEYS)
    create, stored = graph.openai("red").chat.completions.create, other.openai("red").chat.completions
    made = [await create(model="m", messages=HELLO, store=True, metadata={"day": day}) for day in ("1", "2", "1")]
    await create(model="m", messages=HELLO)
    ids = [each.id for each in made]
    assert (await stored.retrieve(ids[0])).to_dict() == made[0].to_dict() | {"metadata": {"day": "1"}}
    assert [each.id async for each in stored.list(limit=2)] == ids
    assert [each.id async for each in stored.list(limit=1, order="desc", metadata={"day": "1"})] == ids[::-2]
    assert [each async for each in stored.list(model="other")] == []
    await stored.update(ids[0], metadata={"day": "2"})
    assert [each.id async for each in stored.list(metadata={"day": "2"})] == ids[:2]
    other.http.headers["x-api-key"] = "red"
    page = await other.get(f"/v1/chat/completions/{ids[0]}/messages", limit=1)
    assert (page["data"][0]["content_parts"], page["has_more"]) == (HELLO[0]["content"], True)
    page = await other.get(f"/v1/chat/completions/{ids[0]}/messages", after=page["last_id"])
    assert [(each["role"], each["content"]) for each in page["data"]] == [("user", "hello")]

    foreign = graph.openai("blue").chat.completions
    assert [each async for each in foreign.list()] == []
    for method in (foreign.retrieve, foreign.delete, foreign.messages.list, lambda i: foreign.update(i, metadata={})):
        with pytest.raises(openai.NotFoundError):
            await method(ids[0])
    assert [(await stored.delete(each)).deleted for each in ids] == [True] * 3
    assert await row_counts(graph) == {}


async def test_a_streamed_completion_is_stored_as_an_unstreamed_one_is(replica):
    graph = await replica()
    fields = {
        "tools": [{"function": {"name": "get_tide", "parameters": PORT}}],
        "n": 2,
        "store": True,
        "request_id": "a",
    }
    whole = await graph.chat("Both ports?", **fields)
    await graph.chat("hello", **fields)
    chunks = await graph.chat("Both ports?", stream=True, **fields)
    stored = await graph.get(f"/v1/chat/completions/{chunks[0]['id']}")
    assert (stored["choices"], stored["usage"], stored["object"]) == (whole["choices"], whole["usage"], whole["object"])
    assert (await row_counts(graph))["completions"] == 1


async def test_turns_share_their_messages_and_expire(replica):
    graph, history = await replica(response_ttl_days=1e-12), [{"role": "user", "content": "ebb and flow " * 3000}]
    for _ in range(5):
        history += [{"role": "assistant", "content": "Ahoy."}, {"role": "user", "content": "hello"}]
        path = "/v1/chat/completions/" + (await graph.post("/v1/chat/completions", messages=history, store=True))["id"]
    assert await stored_bytes(graph) < 2 * len(history[0]["content"])
    await graph.get(path, 404)
    await graph.database.write(completions.purge)
    assert await row_counts(graph) == {}


async def test_a_client_hears_if_it_was_not_stored(replica):
    graph = await replica()
    assert (await graph.chat(store=True, metadata={"a": 1}, status=400))["error"]["param"] == "metadata.a"
    with cut_off(graph):
        await graph.chat(store=True, status=503)
        assert "error" in (await graph.chat(store=True, stream=True))[-1]
        await graph.chat(store=False, metadata={"a": 1})
    await LocalGraph(scripted_model()).chat(store=True)
