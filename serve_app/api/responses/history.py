"""From items to the neutral messages."""

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Message, ToolCall
from serve_app.api.content import joined
from serve_app.api.responses.raw_input import as_arguments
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
    else:
        arguments = item["arguments"] if item["type"] == "function_call" else as_arguments(item["input"])
        name = flat_name(item.get("namespace"), item["name"])
        turn.tool_calls.append(ToolCall(item["call_id"], name, arguments or "{}"))


def messages_of(items: list[Item]) -> list[Message]:
    """Neighbouring reasoning, messages and calls of the assistant are one turn, as the model wrote them."""
    messages: list[Message] = []
    names: dict[str, str] = {}
    for item in items:
        if item["type"] in _OUTPUTS:
            call_id = item["call_id"]
            messages.append(Message("tool", _text(item["output"]), names.get(call_id), tool_call_id=call_id))
        elif item.get("role", "assistant") != "assistant":
            messages.append(Message("user" if item["role"] == "user" else "system", _text(item["content"])))
        elif item["type"] != "reasoning" or item["content"] or item["summary"]:
            if not messages or messages[-1].role != "assistant":
                messages.append(Message("assistant", ""))
            _fold(messages[-1], item)
            if item["type"] in _CALLS:
                names[item["call_id"]] = messages[-1].tool_calls[-1].name
    return messages


def check_outputs(earlier: list[Item], new: list[Item]) -> None:
    calls = {item["call_id"] for item in earlier if item["type"] in _CALLS}
    for index, item in enumerate(new):
        if item["type"] in _CALLS:
            calls.add(item["call_id"])
        elif item["type"] in _OUTPUTS and item["call_id"] not in calls:
            param = f"input[{index}].call_id"
            raise InvalidRequest(f"`{param}` is {item['call_id'][:100]!r}, but no earlier call has that id.", param)
