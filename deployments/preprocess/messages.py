"""Fitting a conversation to what its template can express."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from deployments.contracts.request import Message, ToolCall
from deployments.json_text import check_depth, read_json
from deployments.preprocess import tool_text
from deployments.preprocess.abilities import Abilities


def fit_messages(messages: list[Message], tools: list[dict[str, Any]], abilities: Abilities) -> list[Message]:
    """Rewrite what the template would refuse, drop or move. Whatever it can express stays as it is."""
    if tools and not abilities.tools:
        messages = _with_system_text(messages, tool_text.declarations(tools))
    fitted: list[Message] = []
    for message, rewritten in _with_known_roles(messages, abilities):
        last = fitted[-1] if fitted else None
        if last is not None and _must_join(last, message, rewritten, abilities):
            content = "\n\n".join(text for text in (last.content, message.content) if text)
            fitted[-1] = replace(message, content=content, reasoning=message.reasoning or last.reasoning)
        else:
            fitted.append(message)
    return fitted


def _with_system_text(messages: list[Message], text: str) -> list[Message]:
    if messages[0].role == "system":
        return [replace(messages[0], content=f"{messages[0].content}\n\n{text}"), *messages[1:]]
    return [Message("system", text), *messages]


def _with_known_roles(messages: list[Message], abilities: Abilities) -> Iterator[tuple[Message, bool]]:
    """Each message in a role that the template renders in place, and whether it is a tool result made user text."""
    leading = True
    for message in messages:
        leading = leading and message.role == "system"
        if message.role == "system" and not (
            abilities.system == "anywhere" or (leading and abilities.system != "none")
        ):
            # Moving it to the top instead would change the prompt's start, and so spoil the prefix cache.
            yield Message("user", message.content), False
        elif abilities.arguments is None and message.role == "tool":
            yield Message("user", tool_text.result(message.content)), True
        elif abilities.arguments is None and message.tool_calls:
            content = tool_text.with_calls(message.content, message.tool_calls)
            yield replace(message, content=content, tool_calls=[]), False
        else:
            yield message, False


def _must_join(last: Message, message: Message, is_result: bool, abilities: Abilities) -> bool:
    if last.role != message.role or message.role == "tool" or last.tool_calls:
        return False
    if message.role == "system":
        return abilities.system == "one"
    return is_result or not abilities.repeated_roles


def template_message(message: Message, abilities: Abilities) -> dict[str, Any]:
    """A message as templates read it. Empty fields are left out, since templates print or trip over them."""
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [_template_call(call, abilities) for call in message.tool_calls],
    }
    return {"role": message.role, "content": message.content} | {key: item for key, item in optional.items() if item}


def _template_call(call: ToolCall, abilities: Abilities) -> dict[str, Any]:
    arguments = call.arguments if abilities.arguments == "string" else _as_mapping(call.arguments)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _as_mapping(arguments: str) -> dict[str, Any]:
    try:
        value = read_json(arguments)
        check_depth(value)
    except ValueError:
        value = None
    # A call that was cut off must not fail every later turn, and the model should still see what it wrote.
    return value if isinstance(value, dict) else {"raw_arguments": arguments}
