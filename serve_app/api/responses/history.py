"""Converting the Responses API's items to neutral messages."""

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Message, ToolCall
from serve_app.api.common.content import joined
from serve_app.api.responses.raw_input import as_arguments
from serve_app.api.responses.server_items import SERVER_CALLS, outcomes, past_call
from serve_app.api.responses.tools import flat_name
from serve_app.store.records import CachedItem, Item

_CALLS = ("function_call", "custom_tool_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_TEXT_FIELDS = {"message": "content", "reasoning": "content"} | dict.fromkeys(_OUTPUTS, "output")


def _text(item: Item, parts: str | list[Item]) -> str:
    """A text of one part is that part's own string, so a message takes no memory beside its cached item."""
    if isinstance(parts, str):
        return parts
    if len(parts) == 1:
        return parts[0]["text"]  # type: ignore[no-any-return]
    return getattr(item, "text", None) or "\n".join([part["text"] for part in parts])


def for_cache(item: Item) -> Item:
    """Adds the text that the model reads of the item, if that would otherwise be put together on every turn."""
    cached, kind = CachedItem(item), item["type"]
    if kind == "custom_tool_call":
        cached.text = as_arguments(item["input"])
    elif kind in _TEXT_FIELDS:
        parts = item[_TEXT_FIELDS[kind]] or item.get("summary")
        if isinstance(parts, list) and len(parts) > 1:
            cached.text = _text(item, parts)
    return cached


def _call(item: Item) -> ToolCall:
    if item["type"] == "function_call":
        arguments = item["arguments"]
    else:
        arguments = getattr(item, "text", None) or as_arguments(item["input"])
    return ToolCall(item["call_id"], flat_name(item.get("namespace"), item["name"]), arguments or "{}")


def messages_of(items: list[Item], as_sent: list[Item]) -> list[Message]:
    """Converts items to messages. `as_sent` are the same items before they got ids, which may be cached ones.

    The assistant's adjacent reasoning, messages and calls form one turn, as the model wrote them. The results of calls
    that the server ran follow their turn as tool messages.
    """
    messages: list[Message] = []
    names: dict[str, str] = {}
    results = outcomes(items)
    turn: Message | None = None
    for named, item in zip(items, as_sent, strict=True):
        kind = item["type"]
        if kind in _OUTPUTS:
            call_id, turn = item["call_id"], None
            messages.append(Message("tool", _text(item, item["output"]), names.get(call_id), tool_call_id=call_id))
        elif kind == "message" and (role := item.get("role", "assistant")) != "assistant":
            turn = None
            messages.append(Message("user" if role == "user" else "system", _text(item, item["content"])))
        elif kind == "message" or kind == "reasoning":
            parts = item["content"] if kind == "message" else item["content"] or item["summary"]
            if not parts and kind == "reasoning":
                continue
            if turn is None or (results and turn.tool_calls and all(call.id in results for call in turn.tool_calls)):
                messages.append(turn := Message("assistant", ""))
            if kind == "message":
                turn.content = joined(turn.content, _text(item, parts))
            else:
                turn.reasoning = joined(turn.reasoning, _text(item, parts)) or None
        elif kind in _CALLS or (kind in SERVER_CALLS and named["id"] in results):
            if turn is None:
                messages.append(turn := Message("assistant", ""))
            turn.tool_calls.append(call := _call(item) if kind in _CALLS else past_call(named))
            if kind in _CALLS:
                names[call.id] = call.name
            else:
                messages.append(Message("tool", results[call.id], call.name, tool_call_id=call.id))
        elif kind == "mcp_approval_response":  # An approval ends a response, and so a turn.
            turn = None
    return messages


def check_outputs(earlier: list[Item], new: list[Item]) -> None:
    calls = {item["call_id"] for item in earlier if item["type"] in _CALLS}
    for index, item in enumerate(new):
        if item["type"] in _CALLS:
            calls.add(item["call_id"])
        elif item["type"] in _OUTPUTS and item["call_id"] not in calls:
            param = f"input[{index}].call_id"
            raise InvalidRequest(f"`{param}` is {item['call_id'][:100]!r}, but no earlier call has that id.", param)
