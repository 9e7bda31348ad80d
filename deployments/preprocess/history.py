"""Pairs past tool calls with their results, and gives them the order and ids that a family's prompts need."""

import hashlib
import re
from collections import defaultdict, deque

from msgspec.structs import replace

from deployments.contracts.request import Message, ToolCall
from deployments.families.calls import NINE_CHARACTERS, Calls, id_in_name

_IN_NAME = re.compile(r"functions\.(.+):(\d{1,9})")


def _nine_characters(call_id: str) -> str:
    return call_id if NINE_CHARACTERS.fullmatch(call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _next_index(call: ToolCall, index: int) -> int:
    """The index of the call after this one. If a history's start was trimmed, its ids run ahead of its call count."""
    return max(index, int(match[2])) + 1 if (match := _IN_NAME.fullmatch(call.id)) else index + 1


def next_call_index(messages: list[Message], index: int = 0) -> int:
    """The index of the first call after these messages, if their own first has `index`."""
    for message in messages:
        for call in message.tool_calls:
            index = _next_index(call, index)
    return index


def answered_calls(messages: list[Message]) -> dict[int, tuple[int, int]]:
    """Map the index of each tool result to the index of its call's message, and the call's position in that.

    Clients reuse ids across turns and even within one. So a result belongs to the latest turn that has its id, and
    there to the first call that is still unanswered.
    """
    answered = {}
    open_calls: dict[str, deque[tuple[int, int]]] = {}
    for place, message in enumerate(messages):
        turn: dict[str, deque[tuple[int, int]]] = defaultdict(deque)
        for position, call in enumerate(message.tool_calls):
            turn[call.id].append((place, position))
        open_calls |= turn
        if message.role == "tool" and (waiting := open_calls.get(message.tool_call_id or "")):
            answered[place] = waiting.popleft() if len(waiting) > 1 else waiting[0]
    return answered


def normalize_history(messages: list[Message], syntax: Calls, index: int = 0) -> list[Message]:
    """Put results behind their calls, and give calls the family's own kind of id, counting from `index`."""
    messages = results_behind_calls(messages, in_call_order=syntax.ids != "in_name")
    if syntax.ids == "none":
        return messages
    answered = answered_calls(messages)
    adapted: list[Message] = []
    for place, message in enumerate(messages):
        calls = []
        for call in message.tool_calls:
            if syntax.ids == "nine_characters":
                call_id = _nine_characters(call.id)
            else:
                # The template prints the id in place of the name, and the model would imitate an id in another form.
                is_own = (match := _IN_NAME.fullmatch(call.id)) is not None and match[1] == call.name
                call_id = call.id if is_own else id_in_name(call.name, index)
            calls.append(replace(call, id=call_id))
            index = _next_index(call, index)
        result_id = message.tool_call_id
        if place in answered:
            result_id = adapted[answered[place][0]].tool_calls[answered[place][1]].id
        elif result_id is not None and syntax.ids == "nine_characters":
            result_id = _nine_characters(result_id)
        adapted.append(replace(message, tool_calls=calls, tool_call_id=result_id))
    return adapted


def results_behind_calls(messages: list[Message], in_call_order: bool) -> list[Message]:
    """Move each result up to its call. Templates refuse or drop one that another message separates from its call."""
    answered = answered_calls(messages)

    def key(place: int) -> tuple[int, int]:
        turn, position = answered.get(place, (place, -1))
        return turn, position if in_call_order else min(position, 0)

    return [messages[place] for place in sorted(range(len(messages)), key=key)]


def not_run(call: ToolCall) -> Message:
    return Message("tool", "This call was not run.", call.name, tool_call_id=call.id)


def with_every_result(messages: list[Message]) -> list[Message]:
    """Add a placeholder result after each unanswered call, such as one that the token limit cut off."""
    answered = set(answered_calls(messages).values())
    whole = []
    for place, message in enumerate(messages):
        whole.append(message)
        for position, call in enumerate(message.tool_calls if place < len(messages) - 1 else ()):
            if (place, position) not in answered:
                whole.append(not_run(call))
    return whole


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Give each call a message of its own, followed by its results, for a template that refuses parallel calls."""
    answered = answered_calls(messages)
    results: dict[tuple[int, int], list[Message]] = defaultdict(list)
    for place, call in answered.items():
        results[call].append(messages[place])
    split = []
    for place, message in enumerate(messages):
        for position, single in enumerate(message.tool_calls):
            turn = (
                replace(message, tool_calls=[single]) if not position else Message("assistant", "", tool_calls=[single])
            )
            split += [turn, *results[place, position]]
        if not message.tool_calls and place not in answered:
            split.append(message)
    return split
