"""Whatever order a client's messages have, every publisher's template gets them, with what the client wrote."""

import random
from itertools import count

from deployments.contracts.request import Conversation, Message, Tool, ToolCall
from deployments.preprocess.preprocessor import Preprocessor

TOOLS = [Tool("read", "Reads.", {"type": "object", "properties": {"path": {"type": "string", "description": "A."}}})]


def history(chance):
    words, messages = (f"w{number:03}" for number in count()), []
    for kind in chance.choices(["system", "user", "assistant", "round", "result"], k=chance.randint(1, 5)):
        call = ToolCall(f"call{next(words)}0", "read", "{}")
        if kind == "round":
            messages.append(Message("assistant", "", tool_calls=[call]))
        if kind in ("round", "result"):
            messages.append(Message("tool", next(words), tool_call_id=call.id))
        else:
            messages.append(Message(kind, next(words)))
    return messages


def test_any_order_of_roles_is_rendered_whole(published):
    chance, preprocessor = random.Random(0), Preprocessor(published[1])
    for _ in range(60):
        messages = history(chance)
        prompt = preprocessor.render(Conversation(messages=messages, tools=TOOLS))
        lost = [message.content for message in messages if message.content not in prompt]
        assert lost == [], [message.role + "+" * bool(message.tool_calls) for message in messages]


def test_a_reminder_keeps_the_reasoning_of_a_tool_loop(published):
    call = Message("assistant", "", reasoning="Older log first.", tool_calls=[ToolCall("abc123XYZ", "read", "{}")])
    loop = [Message("user", "Compare."), call, Message("tool", "calm", tool_call_id="abc123XYZ")]
    plain, reminded = (
        Preprocessor(published[1]).render(Conversation(messages=loop + more, tools=TOOLS))
        for more in ([], [Message("system", "Budget: 9000.")])
    )
    assert "Budget: 9000." in reminded
    assert (call.reasoning in reminded) == (call.reasoning in plain)
