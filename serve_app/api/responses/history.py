"""Converting the Responses API's items to neutral messages."""

from deployments.contracts.media import text_of
from deployments.contracts.request import Message, Role, ToolCall
from serve_app.api.common.content import TurnTexts
from serve_app.api.common.raw_input import as_arguments
from serve_app.api.responses import client_tools, other_items
from serve_app.api.responses.media import neutral_parts
from serve_app.api.responses.server_items import SCHEMAS as SERVER_ITEMS
from serve_app.api.responses.server_items import SERVER_CALLS, outcomes, past_call
from serve_app.api.responses.tools import flat_name
from serve_app.store import files
from serve_app.store.records import CachedItem, Item

_CALLS = ("function_call", "custom_tool_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_USUAL = {"message", "reasoning", "item_reference", *_CALLS, *_OUTPUTS, *SERVER_ITEMS}
_TEXT_FIELDS = {"message": "content", "reasoning": "content"} | dict.fromkeys(_OUTPUTS, "output")


def _text(item: Item, parts: str | list[Item]) -> str:
    """A text of one part is that part's own string, so a message takes no memory beside its cached item."""
    if isinstance(parts, str):
        return parts
    if len(parts) == 1:
        return parts[0]["text"]  # type: ignore[no-any-return]
    return getattr(item, "text", None) or "\n".join([part["text"] for part in parts])


def _input(role: Role, item: Item, parts: str | list[Item]) -> Message:
    """A message of the client's, or a result."""
    if type(item) is not CachedItem and files.parts_with_files(item):
        item = for_cache(item)
    if neutral := getattr(item, "parts", None):
        return Message(role, item.text, parts=neutral)  # type: ignore[attr-defined]
    return Message(role, _text(item, parts))


def for_cache(item: Item) -> Item:
    """Adds the text that the model reads of the item, if that would otherwise be put together on every turn."""
    cached, kind = CachedItem(item), item["type"]
    if files.parts_with_files(item):
        field = _TEXT_FIELDS[kind]
        cached[field] = [CachedItem(part) if files.is_file(part) else part for part in item[field]]
        cached.parts = neutral_parts(item[field])
        cached.text = text_of(cached.parts)
    elif kind == "custom_tool_call":
        cached.text = as_arguments(item["input"])
    elif kind in _TEXT_FIELDS:
        parts = item[_TEXT_FIELDS[kind]] or item.get("summary")
        if isinstance(parts, list) and len(parts) > 1:
            cached.text = _text(item, parts)
    elif kind not in _USUAL and (text := other_items.text_of(item)):
        cached.text = text
    return cached


def role_of(item: Item) -> str:
    """Whose item it is. One that only changes a setting counts as the system's."""
    kind, role = item["type"], item.get("role")
    if kind in ("additional_tools", "configuration_update", *other_items.NOTES) or role in ("system", "developer"):
        return "system"
    if kind.endswith("_output"):
        return "tool"
    return "user" if kind == "agent_message" or role == "user" else "assistant"


def _result(item: Item, result: Message, names: dict[str, str]) -> Message:
    if call_id := item.get("call_id"):
        result.name, result.tool_call_id = names.get(call_id) or item.get("name"), call_id
        return result
    # Codex reports an event in this form, such as a timer that has fired.
    title = f"Output of {flat_name(item.get('namespace'), item.get('name') or 'a tool')}:"
    return Message("user", "").with_parts([title, *(result.parts or [result.content])])


def _add_other(
    messages: list[Message], item: Item, turn: Message | None, names: dict[str, str], texts: TurnTexts
) -> Message | None:
    """Adds an item of a rarer type, and returns the assistant's turn that is open after it."""
    if (text := getattr(item, "text", None) or other_items.text_of(item)) is None:
        return turn
    kind, role = item["type"], role_of(item)
    if kind == "agent_message" and messages and (last := messages[-1]).role == "tool":
        # It is no new question, for which some templates would drop the reasoning and with it the cached prefix.
        messages[-1] = last.with_parts([*(last.parts or [last.content]), f"\n{text}"])
        return None
    if role != "assistant":
        own = {"call_id": item.get("call_id"), "name": kind.removesuffix("_output")}
        is_result = kind in client_tools.OUTPUTS
        messages.append(
            _result(own, Message("tool", text), names)
            if is_result
            else Message("system" if role == "system" else "user", text)
        )
        return None
    if turn is None:
        messages.append(turn := Message("assistant", ""))
    if kind in client_tools.CALLS and (call_id := item.get("call_id")):
        names[call_id] = client_tools.CALLS[kind]
        turn.tool_calls.append(ToolCall(call_id, names[call_id], text))
    else:
        texts.add(turn, "content", text)
    return turn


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
    results, texts = outcomes(items), TurnTexts()
    turn: Message | None = None
    for named, item in zip(items, as_sent, strict=True):
        kind = item["type"]
        if kind in _OUTPUTS:
            turn = None
            messages.append(_result(item, _input("tool", item, item["output"]), names))
        elif kind == "message" and (role := item.get("role", "assistant")) != "assistant":
            turn = None
            messages.append(_input("user" if role == "user" else "system", item, item["content"]))
        elif kind == "message" or kind == "reasoning":
            parts = item["content"] if kind == "message" else item["content"] or item["summary"]
            if not parts and kind == "reasoning":
                continue
            if turn is None or (results and turn.tool_calls and all(call.id in results for call in turn.tool_calls)):
                messages.append(turn := Message("assistant", ""))
            texts.add(turn, "content" if kind == "message" else "reasoning", _text(item, parts))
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
        elif kind not in _USUAL:
            turn = _add_other(messages, item, turn, names, texts)
    texts.finish()
    return messages
