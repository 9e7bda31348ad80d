"""Whatever order a client's messages have, every publisher's template gets them, with what the client wrote."""

import random
from itertools import count, pairwise

import pytest

from deployments.contracts.request import Conversation, Message, Tool, ToolCall
from deployments.preprocess.preprocessor import Preprocessor

TOOLS = [Tool("read", "Reads.", {"type": "object", "properties": {"path": {"type": "string", "description": "A."}}})]
KINDS = ["system", "user", "assistant", "round", "round with text", "result", "quote", "unanswered"]
REMINDERS = [Message("system", "Budget: 9000."), Message("user", "<system-reminder>Budget: 9000.</system-reminder>")]


def history(chance):
    """Messages, and the words in them."""
    numbers, words, messages = count(), [], []

    def word():
        words.append(f"w{next(numbers):03}")
        return words[-1]

    for kind in chance.choices(KINDS, k=chance.randint(1, 6)):
        call_id = f"call{next(numbers):05}"
        if kind.startswith(("round", "unanswered")):
            call = ToolCall(call_id, "read", f'{{"path": "{word()}", "limit": null}}')
            messages.append(Message("assistant", word() if kind.endswith("text") else "", tool_calls=[call]))
        if kind.startswith(("round", "result")):
            messages.append(Message("tool", word(), tool_call_id=call_id))
        elif kind == "quote":
            messages.append(Message("assistant", f"{word()} `</think>` `[/THINK]` `<channel|>` {word()}"))
        elif kind != "unanswered":
            messages.append(Message(kind, word()))
    return messages, words


def test_any_order_of_roles_is_rendered_whole(published):
    chance, preprocessor = random.Random(0), Preprocessor(published[1])
    for _ in range(80):
        messages, words = history(chance)
        prompt = preprocessor.render(Conversation(messages=messages, tools=TOOLS))
        roles = [message.role + "+" * bool(message.tool_calls) for message in messages]
        assert [word for word in words if word not in prompt] == [], roles


@pytest.mark.parametrize("reminder", REMINDERS)
def test_each_prompt_of_a_tool_loop_extends_the_last(published, reminder):
    """A reminder costs the loop neither its reasoning nor its cached prefix."""
    name, model = published
    preprocessor, messages, prompts = Preprocessor(model), [Message("system", "Be brief."), Message("user", "Go.")], []
    for turn in range(4):
        call = ToolCall(f"call{turn:05}", "read", '{"path": "a"}')
        messages.append(Message("assistant", "Looking." * (turn % 2), reasoning=f"Thought {turn}.", tool_calls=[call]))
        messages += [Message("tool", "calm", tool_call_id=call.id), *[reminder] * (turn > 0)]
        prompts.append(preprocessor.render(Conversation(messages=messages, tools=TOOLS)))
    assert prompts[-1].count("Budget: 9000.") == 3
    assert ("Thought 0." in prompts[-1]) == ("Thought 0." in prompts[0])
    for earlier, later in pairwise(prompts):
        # Only the header of the reply may differ, which a template can write in another way for a past turn.
        assert later.startswith(earlier[: max(earlier.rindex("calm"), earlier.rfind("9000.")) + 4]), name
