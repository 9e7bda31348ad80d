"""Format 2 stores each text once per owner, gives it back unchanged, and deletes it with its last user."""

import asyncio
import random
import threading

import pytest
from sqlalchemy import select

from serve_app.store import drafts, responses, shared, tables
from serve_app.store.database import Database
from serve_app.store.drafts import Draft
from serve_app.store.marks import TIME_OFFSET
from serve_app.store.packing import Packer
from serve_app.store.records import FinalRecord, ItemHistory, NewResponse
from tests.support.local import until
from tests.support.responses import check_stream
from tests.support.stores import row_counts, statements, stored_bytes

TOOLS = [
    {"type": "function", "name": f"tool_{n}", "description": f"Number {n} →. " * 60, "parameters": {}, "strict": False}
    for n in range(10)
]
RULES = "Mind the tide \1\2\3. " * 300
FIELDS = {"tools": TOOLS, "instructions": RULES, "max_output_tokens": 2}


def entries(count, start=0, with_ids=False):
    return [
        {"role": "user", "content": f"Entry {n}: " + "calm sea, " * 20} | ({"id": f"msg_{n}"} if with_ids else {})
        for n in range(start, start + count)
    ]


async def input_items(graph, response_id):
    return (await graph.get(f"/v1/responses/{response_id}/input_items", order="asc", limit=100))["data"]


async def texts(graph):
    return b"".join(await graph.database.read(lambda connection: connection.scalars(select(tables.texts.c.data)).all()))


async def test_a_turn_adds_only_what_is_new_in_it_however_its_history_is_given(replica):
    graph = await replica()
    conversation = (await graph.post("/v1/conversations", items=entries(40)))["id"]
    first = await graph.respond(entries(40), **FIELDS)
    await graph.respond(entries(40, with_ids=True), **FIELDS)
    for request in (
        {"input": entries(41)},
        {"input": entries(42), "stream": True},
        {"input": entries(43), "stream": True, "background": True},
        {"input": entries(41, with_ids=True)},
        {"input": entries(1, 50), "previous_response_id": first["id"]},
        {"input": entries(1, 51), "conversation": conversation},
    ):
        before = await stored_bytes(graph)
        await graph.respond(**request, **FIELDS)
        assert await stored_bytes(graph) - before < 4000  # The history alone has 10 kB, and so have the tools.
    stored = await texts(graph)
    assert (stored.count(b"tool_9"), stored.count(b"Mind the tide"), stored.count(b"Entry 42:")) == (1, 300, 1)


@pytest.mark.parametrize("mode", [{}, {"stream": True}, {"stream": True, "background": True}], ids=str)
async def test_what_was_shared_reads_back_as_it_was_given(replica, mode):
    one, other = await replica(), await replica()
    given = [*entries(30), *entries(2, 30, with_ids=True) * 2, {"id": "not valid", "role": "user", "content": "\0"}]
    await one.respond(given[:-1], **FIELDS)
    reply = await one.respond(given, **FIELDS, **mode)
    response = check_stream(reply) if mode else reply
    assert (response["tools"], response["instructions"]) == (TOOLS, RULES)
    assert await other.get(f"/v1/responses/{response['id']}") == response
    for event in reply if mode else []:
        assert event.get("response", response)["tools"] == TOOLS
    items = await input_items(other, response["id"])
    assert [item["content"][0]["text"] for item in items] == [item["content"] for item in given]
    ids = [f"msg_{response['id'][5:]}1{index:03x}" for index in range(len(given))]
    assert [item["id"] for item in items] == [*ids[:30], "msg_30", "msg_31", *ids[32:]]
    await other.respond([{"type": "item_reference", "id": ids[7]}], max_output_tokens=1)
    assert other.last_prompt().count("Entry") == other.last_prompt().count("Entry 7:") == 1


async def test_a_text_goes_with_its_last_user_and_no_owner_shares_anothers(replica):
    graph = await replica(keys=["ops=one", "lab=two"])
    ops, lab = graph.openai("one").responses, graph.openai("two").responses
    short = await ops.create(input=entries(20), **FIELDS)
    long = await ops.create(input=entries(30), **FIELDS)
    edited = await ops.create(input=entries(5) + entries(20, 6), max_output_tokens=2)
    later = await ops.create(input="And?", previous_response_id=short.id, max_output_tokens=2)
    strange = await lab.create(input=entries(20), **FIELDS)
    assert (await texts(graph)).count(b"Entry 7:") == 2
    await lab.delete(strange.id)
    words = {b"Entry 29:", b"Entry 25:", b"Entry 5:", b"tool_9"}
    for response, gone in ((long, b"Entry 29:"), (short, b"tool_9"), (edited, b"Entry 25:"), (later, b"Entry 5:")):
        await ops.delete(response.id)
        words.remove(gone)
        stored = await texts(graph)
        assert [stored.count(word) for word in (gone, *words)] == [0] + [1] * len(words)
    assert await row_counts(graph) == {}


async def test_expiry_removes_shared_texts_and_no_cache_brings_a_response_back(replica):
    graph, other = await replica(), await replica()
    expire = tables.responses.update().values(expires_at=TIME_OFFSET)
    expiring = await graph.respond(entries(20), **FIELDS)
    deleted = await other.respond(entries(21), **FIELDS)
    for response in (expiring, deleted):
        assert await input_items(graph, response["id"])
    await other.openai().responses.delete(deleted["id"])
    await other.database.write(lambda connection: connection.execute(expire))
    for response in (expiring, deleted):
        await graph.respond(previous_response_id=response["id"], status=400)
        await graph.get(f"/v1/responses/{response['id']}/input_items", 404)
    await graph.database.write(responses.purge)
    assert await row_counts(graph) == {}


async def test_a_cached_history_is_not_read_again_but_follows_changes_and_keeps_its_owner(replica):
    one, other = await replica(keys=["ops=one", "lab=two"]), await replica(keys=["ops=one"])
    for graph in (one, other):
        graph.http.headers["authorization"] = "Bearer one"
    path = f"/v1/conversations/{(await one.post('/v1/conversations', items=entries(3, with_ids=True)))['id']}"
    conversation = {"conversation": path[18:], "max_output_tokens": 1}
    last = await one.respond(entries(20, 10), **conversation)
    for graph in (one, *[other] * 10, one):
        last = await graph.respond("Next.", previous_response_id=last["id"], max_output_tokens=1)
    chained = {"previous_response_id": last["id"], "max_output_tokens": 1}
    with statements() as seen:
        await one.respond(**chained)
    assert one.last_prompt().count("Next.") == 12
    assert [sql for sql in seen if "RECURSIVE" in sql] == []
    await other.http.delete(f"{path}/items/msg_1")
    await other.post(f"{path}/items", items=entries(1, 99))
    for request, counts in ((chained, [1, 0, 0]), (conversation, [1, 0, 1])):
        await one.respond(**request)
        assert [one.last_prompt().count(f"Entry {n}:") for n in (2, 1, 99)] == counts
    one.http.headers["authorization"] = "Bearer two"
    await one.respond(**chained, status=400)
    await one.respond(**conversation, status=404)
    one.http.headers["authorization"] = "Bearer one"
    await other.http.delete(path)
    await one.respond(**conversation, status=404)


def ended(response_id, numbers):
    items = [{"type": "message", "id": f"m{n}", "content": "x" * 3000} for n in numbers]
    draft = Draft(NewResponse(response_id, "ops", False, ItemHistory(), items, items), Packer([b"[1]", b'"rules"']))
    return draft, FinalRecord("completed", b"{}", b"[]", 3600)


@pytest.fixture
async def two(postgres):
    url = postgres.new_database()
    yield (databases := [Database(url), Database(url)])
    for database in databases:
        await database.close()


async def test_texts_that_are_deleted_just_after_a_writer_found_them_are_written_again(two, monkeypatch):
    writer, deleter = two
    await writer.write(responses.save, ended("old", range(5)))
    has_asked, is_deleted, rows_after = threading.Event(), threading.Event(), shared.TextList.rows_after
    monkeypatch.setattr(
        shared.TextList, "rows_after", lambda *args: has_asked.set() or (is_deleted.wait(30) and rows_after(*args))
    )
    saving = asyncio.create_task(writer.write(responses.save, ended("new", range(6))))
    await until(has_asked.is_set)
    assert await deleter.write(responses.remove, "ops", "old")
    is_deleted.set()
    await saving
    assert len((await deleter.read(shared.read, "input", ["new"]))["new"]) == 6


async def test_replicas_that_write_and_delete_the_same_texts_lose_none_and_leave_none(two):
    async def client(number):
        chance = random.Random(number)
        for turn in range(8):
            key, numbers = f"{number}.{turn}", [chance.randrange(2) for _ in range(chance.randint(1, 5))]
            await chance.choice(two).write(responses.save, ended(key, numbers))
            stored = (await chance.choice(two).read(shared.read, "input", [key]))[key]
            assert [int(text.split(b'"id":"m')[1][:1]) for text in stored] == numbers
            assert await chance.choice(two).write(responses.remove, "ops", key)

    await asyncio.gather(*map(client, range(6)))
    assert await two[0].read(lambda connection: connection.scalars(select(tables.texts.c.id)).all()) == []


async def test_a_list_longer_than_any_statement_is_stored_and_removed(replica):
    graph = await replica()
    items = [{"type": "message", "id": f"m{n}", "content": []} for n in range(2100)]
    draft = Draft(NewResponse("long", "", False, ItemHistory(), items, items), Packer())
    await graph.database.write(responses.save, (draft, FinalRecord("completed", b"{}", b"[]", 3600)))
    assert await graph.database.read(graph.state.contexts.of_response, "", "long") == (items, [])
    await graph.database.write(responses.remove, "", "long")
    assert await row_counts(graph) == {}


async def test_a_huge_input_takes_no_row_for_each_item(replica, monkeypatch):
    monkeypatch.setattr(drafts, "MAX_SHARED_ITEMS", 20)
    graph = await replica()
    response = await graph.respond(entries(21), max_output_tokens=1)
    listed = await input_items(graph, response["id"])
    assert [item["content"][0]["text"] for item in listed] == [entry["content"] for entry in entries(21)]
    assert await texts(graph) == b""
