"""Adapts a conversation to what its chat template can express."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from deployments.contracts.request import Message, ToolCall
from deployments.families.calls import Calls
from deployments.preprocess import tool_text
from deployments.preprocess.capabilities import TemplateCapabilities
from deployments.preprocess.guard import Guard
from deployments.preprocess.history import normalize_history, one_call_a_turn, with_every_result
from deployments.runtime.deadline import check_deadline


class MessageAdapter:
    """Rewrites the messages that the template would refuse, drop or move, and leaves all others as they are.

    A client's text is guarded before Baton puts its own markers around it. User messages and tool results, where third
    parties' text arrives, get the stricter `untrusted_guard`.
    """

    def __init__(self, capabilities: TemplateCapabilities, syntax: Calls, guard: Guard, untrusted_guard: Guard) -> None:
        self._capabilities = capabilities
        self._syntax = syntax
        self._guard = guard
        self._untrusted_guard = untrusted_guard

    def adapt(self, messages: list[Message], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        capabilities = self._capabilities
        messages = self._acceptable(normalize_history(messages, self._syntax))
        if capabilities.arguments and not capabilities.parallel_calls:
            messages = one_call_a_turn(messages)
        messages = list(map(self._guarded, messages))
        if tools and not capabilities.tools:
            messages = _with_system_text(messages, tool_text.declarations(self._guard.value(tools), self._syntax))
        adapted: list[Message] = []
        for message, is_result in self._with_known_roles(messages):
            check_deadline()
            if adapted and (adapted[-1].role, message.role) == ("tool", "user") and not capabilities.user_after_result:
                adapted[-1] = replace(adapted[-1], content=f"{adapted[-1].content}\n\n{message.content}")
            elif adapted and self._must_join(last := adapted[-1], message, is_result):
                content = "\n\n".join(text for text in (last.content, message.content) if text)
                adapted[-1] = replace(message, content=content, reasoning=message.reasoning or last.reasoning)
            else:
                adapted.append(message)
        if capabilities.system_needs_last_user and adapted[0].role == "system" and adapted[-1].role != "user":
            adapted = _with_system_in_last_user(adapted)
        return list(map(self._entry, adapted))

    def _acceptable(self, messages: list[Message]) -> list[Message]:
        """Repair the history, so that one reply that was empty or cut off does not fail every later turn."""
        capabilities = self._capabilities
        if capabilities.arguments and not capabilities.user_after_result:
            messages = with_every_result(messages)
        if not capabilities.empty_assistant:
            messages = [m for m in messages[:-1] if m.role != "assistant" or m.content or m.tool_calls] + messages[-1:]
        first = next((place for place, message in enumerate(messages) if message.role != "system"), 0)
        if not capabilities.assistant_first and messages[first].role == "assistant":
            messages = [*messages[:first], Message("user", ""), *messages[first:]]
        return messages

    def _guarded(self, message: Message) -> Message:
        check_deadline()
        guard = (self._untrusted_guard if message.role in ("user", "tool") else self._guard).value
        return replace(message, content=guard(message.content), name=guard(message.name))

    def _with_known_roles(self, messages: list[Message]) -> Iterator[tuple[Message, bool]]:
        """Yield each message in a role that the template renders in place.

        The flag beside it is true for a tool result that has become a user message.
        """
        system, knows_calls = self._capabilities.system, self._capabilities.arguments is not None
        leading = True
        for message in messages:
            leading = leading and message.role == "system"
            if message.role == "system" and system != "anywhere" and (not leading or system == "none"):
                # Moving it to the top instead would change the prompt's start, and so spoil the prefix cache.
                yield Message("user", message.content), False
            elif message.role == "tool" and not knows_calls:
                yield Message("user", tool_text.result(message.content)), True
            elif message.tool_calls and not knows_calls:
                guard = self._guard.value
                calls = [(guard(call.name), guard(tool_text.arguments_of(call))) for call in message.tool_calls]
                yield (
                    replace(message, content=tool_text.with_calls(message.content, calls, self._syntax), tool_calls=[]),
                    False,
                )
            else:
                yield message, False

    def _must_join(self, last: Message, message: Message, is_result: bool) -> bool:
        if last.role != message.role or message.role == "tool" or last.tool_calls:
            return False
        if message.role == "system":
            return self._capabilities.system == "one"
        return is_result or not self._capabilities.repeated_roles

    def _entry(self, message: Message) -> dict[str, Any]:
        """Convert a message to a template's mapping, without the empty fields that templates print or fail on."""
        reasoning = self._guard.value(message.reasoning)
        content: Any = message.content
        if reasoning and self._capabilities.thinking_parts:
            content = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": content}]
        optional = {
            "name": message.name,
            "reasoning_content": reasoning,
            "tool_call_id": self._guard.value(message.tool_call_id),
            "tool_calls": self._guard.value(list(map(self._call_entry, message.tool_calls))),
        }
        return {"role": message.role, "content": content} | {key: item for key, item in optional.items() if item}

    def _call_entry(self, call: ToolCall) -> dict[str, Any]:
        check_deadline()
        arguments = call.arguments if self._capabilities.arguments == "string" else tool_text.arguments_of(call)
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _with_system_in_last_user(messages: list[Message]) -> list[Message]:
    """Move the system text into the last user message, where such a template put it when the tool loop began."""
    system, *rest = messages
    if not (users := [place for place, message in enumerate(rest) if message.role == "user"]):
        return messages
    rest[users[-1]] = replace(rest[users[-1]], content=f"{system.content}\n\n{rest[users[-1]].content}")
    return rest


def _with_system_text(messages: list[Message], text: str) -> list[Message]:
    if messages[0].role == "system":
        return [replace(messages[0], content=f"{messages[0].content}\n\n{text}"), *messages[1:]]
    return [Message("system", text), *messages]
