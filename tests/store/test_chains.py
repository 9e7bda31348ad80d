import asyncio

import openai
import pytest

from serve_app.runs import manager
from serve_app.store import responses
from tests.support.local import until
from tests.support.stores import row_counts, statements, stored_bytes


async def chain(graph, *texts, previous=None):
    ids = [previous]
    for text in texts:
        ids.append((await graph.respond(text, previous_response_id=ids[-1], max_output_tokens=2))["id"])
    return ids[1:]


async def test_another_replica_continues_with_the_history_but_not_the_instructions(replica):
    one, other = await replica(), await replica()
    first = await one.respond("hello \0 ' %s", instructions="Be brief.", metadata={"ship": "\0"})
    second = await other.openai().responses.create(input="And?", previous_response_id=first["id"], max_output_tokens=2)
    assert other.last_prompt() == (
        "<|im_start|>user\nhello \0 ' %s<|im_end|>\n<|im_start|>assistant\n<think>A greeting.</think>Ahoy, 🌊 sailor."
        "<|im_end|>\n<|im_start|>user\nAnd?<|im_end|>\n<|im_start|>assistant\n"
    )
    assert await other.get(f"/v1/responses/{first['id']}") == first
    items = [item async for item in one.openai().responses.input_items.list(second.id, limit=1, order="asc")]
    assert [item.type for item in items] == ["message", "reasoning", "message", "message"]
    assert [item async for item in one.openai().responses.input_items.list(second.id, limit=3)] == items[::-1]
    await one.get(f"/v1/responses/{second.id}/input_items", 404, after="msg_none")


async def test_items_can_be_sent_by_reference(replica):
    graph = await replica()
    reasoning, message = (await graph.respond())["output"]
    references = [{"type": "reasoning", "id": reasoning["id"], "summary": []}, {"id": message["id"]}]
    reply = await graph.respond([*references, *references], max_output_tokens=1)
    assert "A greeting." in graph.last_prompt()
    assert "Ahoy" in graph.last_prompt()
    assert len({item["id"] for item in (await graph.get(f"/v1/responses/{reply['id']}/input_items"))["data"]}) == 4
    unstored = (await graph.respond(store=False))["output"][0]["id"]
    await graph.respond([{"type": "reasoning", "id": unstored}], status=404)


@pytest.mark.parametrize(
    ("method", "tail"), [("GET", ""), ("DELETE", ""), ("POST", "/cancel"), ("GET", "/input_items")]
)
async def test_a_malformed_id_is_a_400_and_an_unknown_one_a_404(replica, method, tail):
    graph = await replica()
    unstored = (await graph.respond(store=False))["id"]
    for given, status in {"chatcmpl-1": 400, "resp_1": 404, "resp_%00": 404, unstored: 404}.items():
        assert (await graph.http.request(method, f"/v1/responses/{given}{tail}")).status_code == status


async def test_deleting_links_spares_later_ones_and_in_the_end_leaves_nothing(replica):
    graph = await replica()
    first, second, third = await chain(graph, "one", "two", "three")
    [branch] = await chain(graph, "deux", previous=first)
    for link in (first, second):
        await graph.openai().responses.delete(link)
        await graph.get(f"/v1/responses/{link}", 404)
    refused = await graph.respond(previous_response_id=second, status=400)
    assert refused["error"]["code"] == "previous_response_not_found"
    [fourth] = await chain(graph, "four", previous=third)
    assert all(f"user\n{word}" in graph.last_prompt() for word in ("one", "two", "three", "four"))
    await asyncio.gather(*(graph.openai().responses.delete(link) for link in (third, fourth, branch)))
    assert await row_counts(graph) == {}


async def test_a_link_that_is_deleted_while_the_next_is_generated_is_not_lost(replica):
    graph = await replica(step_ms=150)
    [first] = await chain(graph, "one")
    running = asyncio.create_task(chain(graph, "two", previous=first))
    await until(graph.engine.running)
    await graph.openai().responses.delete(first)
    await chain(graph, "three", previous=(await running)[0])
    assert graph.last_prompt().count("user\none") == 1


async def test_responses_expire_and_later_links_live_on(replica, monkeypatch):
    monkeypatch.setattr(manager, "PURGE_S", 0)
    brief, lasting = await replica(response_ttl_days=1 / 86400), await replica()
    [first], [alone] = await chain(brief, "one"), await chain(brief, "alone")
    [second] = await chain(lasting, "two", previous=first)
    async with asyncio.timeout(30):
        while await row_counts(lasting) != {"responses": 1, "turns": 2}:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    for gone in (first, alone):
        await lasting.get(f"/v1/responses/{gone}", 404)
    await chain(lasting, "three", previous=second)
    assert "user\none" in lasting.last_prompt()


async def test_a_response_that_has_expired_is_gone_before_it_is_purged(replica):
    graph = await replica(response_ttl_days=1e-12)
    await graph.state.manager.close()
    [response] = await chain(graph, "one")
    await asyncio.sleep(0.01)
    await graph.get(f"/v1/responses/{response}", 404)
    assert (await row_counts(graph))["responses"] == 1
    await graph.database.write(responses.purge)
    assert await row_counts(graph) == {}


async def test_turn_200_costs_what_turn_2_does(replica):
    graph = await replica()
    await graph.state.manager.close()  # Its sweep makes queries of its own.
    [last] = await chain(graph, "turn")
    costs = {}
    for turn in range(2, 201):
        before = await stored_bytes(graph) if turn in (2, 200) else None
        with statements() as seen:
            [last] = await chain(graph, "turn", previous=last)
        if before:
            costs[turn] = len(seen), await stored_bytes(graph) - before
    assert graph.last_prompt().count("user\nturn") == 200
    assert 0 < costs[200][0] <= costs[2][0]
    assert costs[200][1] < costs[2][1] * 1.05


async def test_what_is_stored_belongs_to_the_name_of_its_key(replica):
    graph = await replica(keys=["ops=old-secret", "lab=other"])
    ops, lab = graph.openai("old-secret"), graph.openai("other")
    response = await ops.responses.create(input="hello", background=True)
    conversation = await ops.conversations.create(items=[{"role": "user", "content": "hello", "id": "msg_1"}])
    plain = await ops.responses.create(input="hello")
    attempts = [
        *(call(response.id) for call in (lab.responses.retrieve, lab.responses.cancel, lab.responses.delete)),
        lab.responses.retrieve(response.id, stream=True),
        lab.responses.input_items.list(response.id),
        lab.responses.create(input=[{"type": "item_reference", "id": plain.output[1].id}]),
        lab.responses.create(input="x", conversation=conversation.id),
        *(call(conversation.id) for call in (lab.conversations.retrieve, lab.conversations.delete)),
        lab.conversations.update(conversation.id, metadata={}),
        lab.conversations.items.list(conversation.id),
        lab.conversations.items.create(conversation.id, items=[]),
        lab.conversations.items.retrieve("msg_1", conversation_id=conversation.id),
        lab.conversations.items.delete("msg_1", conversation_id=conversation.id),
    ]
    for attempt in attempts:
        with pytest.raises(openai.NotFoundError):
            await attempt
    with pytest.raises(openai.BadRequestError, match="was not found"):
        await lab.responses.create(input="x", previous_response_id=plain.id)
    rotated = await replica(keys=["ops=new-secret"])
    assert (await rotated.openai("new-secret").responses.retrieve(plain.id)) == plain
    with pytest.raises(openai.AuthenticationError):
        await rotated.openai("old-secret").responses.retrieve(plain.id)
