"""Converting the Responses API's items to neutral messages."""

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Message, ToolCall
from serve_app.api.common.content import joined
from serve_app.api.responses.raw_input import as_arguments
from serve_app.api.responses.server_items import SERVER_CALLS, outcomes, past_call
from serve_app.api.responses.tools import flat_name
from serve_app.store.records import Item

_CALLS = ("function_call", "custom_tool_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")


def _text(parts: str | list[Item]) -> str:
    return parts if isinstance(parts, str) else "\n".join(part["text"] for part in parts)


def _fold(turn: Message, item: Item) -> None:
    if item["type"] == "message":
        turn.content = joined(turn.content, _text(item["content"]))
    elif item["type"] == "reasoning":
        turn.reasoning = joined(turn.reasoning, _text(item["content"] or item["summary"])) or None
    elif item["type"] in SERVER_CALLS:
        turn.tool_calls.append(past_call(item))
    else:
        arguments = item["arguments"] if item["type"] == "function_call" else as_arguments(item["input"])
        name = flat_name(item.get("namespace"), item["name"])
        turn.tool_calls.append(ToolCall(item["call_id"], name, arguments or "{}"))


def _is_silent(item: Item) -> bool:
    if item["type"] == "reasoning":
        return not (item["content"] or item["summary"])
    return item["type"] in ("mcp_list_tools", "mcp_approval_response")


def messages_of(items: list[Item]) -> list[Message]:
    """Converts items to messages.

    The assistant's adjacent reasoning, messages and calls form one turn, as the model wrote them. The results of calls
    that the server ran follow their turn as tool messages.
    """
    messages: list[Message] = []
    names: dict[str, str] = {}
    results = outcomes(items)
    turn: Message | None = None
    for item in items:
        kind = item["type"]
        if _is_silent(item) or (kind in SERVER_CALLS and item["id"] not in results):
            # An approval ends a response, and so a turn.
            turn = None if kind == "mcp_approval_response" else turn
        elif kind in _OUTPUTS:
            call_id, turn = item["call_id"], None
            messages.append(Message("tool", _text(item["output"]), names.get(call_id), tool_call_id=call_id))
        elif item.get("role", "assistant") != "assistant":
            turn = None
            messages.append(Message("user" if item["role"] == "user" else "system", _text(item["content"])))
        else:
            is_answered = turn and turn.tool_calls and all(call.id in results for call in turn.tool_calls)
            if turn is None or (is_answered and kind in ("message", "reasoning")):
                messages.append(turn := Message("assistant", ""))
            _fold(turn, item)
            if kind in _CALLS:
                names[item["call_id"]] = turn.tool_calls[-1].name
            elif kind in SERVER_CALLS:
                messages.append(Message("tool", results[item["id"]], turn.tool_calls[-1].name, tool_call_id=item["id"]))
    return messages


def check_outputs(earlier: list[Item], new: list[Item]) -> None:
    calls = {item["call_id"] for item in earlier if item["type"] in _CALLS}
    for index, item in enumerate(new):
        if item["type"] in _CALLS:
            calls.add(item["call_id"])
        elif item["type"] in _OUTPUTS and item["call_id"] not in calls:
            param = f"input[{index}].call_id"
            raise InvalidRequest(f"`{param}` is {item['call_id'][:100]!r}, but no earlier call has that id.", param)
