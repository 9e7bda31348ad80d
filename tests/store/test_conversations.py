import asyncio

import openai
import pytest

from tests.support.stores import row_counts


def user(text, **fields):
    return {"type": "message", "role": "user", "content": text, **fields}


async def texts(client, conversation, **query):
    return [item.content[0].text async for item in client.conversations.items.list(conversation.id, **query)]


async def test_a_conversation_and_its_items_through_the_sdk(replica):
    graph = await replica()
    client = graph.openai()
    conversation = await client.conversations.create(items=[user("one", id="msg_1")], metadata={"ship": "Nao"})
    assert await client.conversations.retrieve(conversation.id) == conversation
    assert (await client.conversations.update(conversation.id, metadata={"a": "b"})).metadata == {"a": "b"}
    added = await client.conversations.items.create(
        conversation.id, items=[user("two", id="msg_1"), user("\0", id="\0")]
    )
    assert "msg_1" not in [item.id for item in added.data]
    assert await texts(client, conversation, limit=2) == ["\0", "two", "one"]
    assert await texts(client, conversation, limit=1, order="asc") == ["one", "two", "\0"]
    two = added.data[0]
    assert await client.conversations.items.retrieve(two.id, conversation_id=conversation.id) == two
    await client.conversations.items.delete(two.id, conversation_id=conversation.id)
    assert await texts(client, conversation) == ["\0", "one"]
    assert (await client.conversations.delete(conversation.id)).deleted
    with pytest.raises(openai.NotFoundError):
        await client.conversations.retrieve(conversation.id)
    assert await row_counts(graph) == {}
    empty = (await graph.http.post("/v1/conversations")).json()
    assert (await client.conversations.items.list(empty["id"])).data == []
    await graph.get("/v1/conversations/resp_1", 400)


@pytest.mark.parametrize("store_it", [True, False])
@pytest.mark.parametrize("mode", [{}, {"stream": True}, {"stream": True, "background": True}], ids=str)
async def test_a_response_reads_its_conversation_and_adds_to_it(replica, mode, store_it):
    graph = await replica()
    client = graph.openai()
    conversation = await client.conversations.create(items=[user("one")])
    await graph.respond(conversation={"id": conversation.id}, store=store_it, **mode)
    assert "user\none" in graph.last_prompt()
    assert await texts(client, conversation, order="asc") == ["one", "hello", "A greeting.", "Ahoy, 🌊 sailor."]


async def test_responses_that_end_together_each_add_their_items_in_one_piece(replica):
    one, other = await replica(), await replica()
    conversation = await one.openai().conversations.create()
    await asyncio.gather(*(graph.respond(conversation=conversation.id) for graph in [one, other] * 4))
    assert await texts(one.openai(), conversation, order="asc") == ["hello", "A greeting.", "Ahoy, 🌊 sailor."] * 8


async def test_a_chain_can_leave_a_conversation_and_outlive_it(replica):
    graph = await replica()
    client = graph.openai()
    conversation = await client.conversations.create(items=[user("before")])
    first = await graph.respond(conversation=conversation.id)
    await client.conversations.items.create(conversation.id, items=[user("after")])
    await client.conversations.delete(conversation.id)
    second = await graph.respond("next", previous_response_id=first["id"], max_output_tokens=1)
    assert [graph.last_prompt().count(word) for word in ("before", "hello", "Ahoy", "after")] == [1, 1, 1, 0]
    for response in (first, second):
        await client.responses.delete(response["id"])
    assert await row_counts(graph) == {}
