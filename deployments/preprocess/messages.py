"""Fitting a conversation to what its template can express."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from deployments.contracts.request import Message, ToolCall
from deployments.families.calls import Calls
from deployments.preprocess import tool_text
from deployments.preprocess.abilities import Abilities
from deployments.preprocess.guard import Guard
from deployments.preprocess.history import fit_history, one_call_a_turn, with_every_result
from deployments.runtime.deadline import check_deadline


class Fitter:
    """Rewrites what the template would refuse, drop or move. Whatever it can express stays as it is.

    Each text is guarded before markers of our own are put around it.
    """

    def __init__(self, abilities: Abilities, syntax: Calls, guard: Guard, stranger_guard: Guard) -> None:
        self._abilities = abilities
        self._syntax = syntax
        self._guard = guard
        self._stranger_guard = stranger_guard

    def fit(self, messages: list[Message], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        abilities = self._abilities
        messages = self._acceptable(fit_history(messages, self._syntax))
        if abilities.arguments and not abilities.parallel_calls:
            messages = one_call_a_turn(messages)
        messages = list(map(self._guarded, messages))
        if tools and not abilities.tools:
            messages = _with_system_text(messages, tool_text.declarations(self._guard.value(tools), self._syntax))
        fitted: list[Message] = []
        for message, is_result in self._with_known_roles(messages):
            check_deadline()
            if fitted and (fitted[-1].role, message.role) == ("tool", "user") and not abilities.user_after_result:
                fitted[-1] = replace(fitted[-1], content=f"{fitted[-1].content}\n\n{message.content}")
            elif fitted and self._must_join(last := fitted[-1], message, is_result):
                content = "\n\n".join(text for text in (last.content, message.content) if text)
                fitted[-1] = replace(message, content=content, reasoning=message.reasoning or last.reasoning)
            else:
                fitted.append(message)
        if abilities.system_needs_last_user and fitted[0].role == "system" and fitted[-1].role != "user":
            fitted = _with_system_in_last_user(fitted)
        return list(map(self._entry, fitted))

    def _acceptable(self, messages: list[Message]) -> list[Message]:
        """A reply that was empty or cut off must not fail every later turn."""
        abilities = self._abilities
        if abilities.arguments and not abilities.user_after_result:
            messages = with_every_result(messages)
        if not abilities.empty_assistant:
            messages = [m for m in messages[:-1] if m.role != "assistant" or m.content or m.tool_calls] + messages[-1:]
        first = next((place for place, message in enumerate(messages) if message.role != "system"), 0)
        if not abilities.assistant_first and messages[first].role == "assistant":
            messages = [*messages[:first], Message("user", ""), *messages[first:]]
        return messages

    def _guarded(self, message: Message) -> Message:
        check_deadline()
        guard = (self._stranger_guard if message.role in ("user", "tool") else self._guard).value
        return replace(message, content=guard(message.content), name=guard(message.name))

    def _with_known_roles(self, messages: list[Message]) -> Iterator[tuple[Message, bool]]:
        """Each message in a role that the template renders in place, and whether it is a tool result made user text."""
        system, knows_calls = self._abilities.system, self._abilities.arguments is not None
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
            return self._abilities.system == "one"
        return is_result or not self._abilities.repeated_roles

    def _entry(self, message: Message) -> dict[str, Any]:
        """A message as templates read it. Empty fields are left out, since templates print or trip over them."""
        reasoning = self._guard.value(message.reasoning)
        content: Any = message.content
        if reasoning and self._abilities.thinking_parts:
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
        arguments = call.arguments if self._abilities.arguments == "string" else tool_text.arguments_of(call)
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _with_system_in_last_user(messages: list[Message]) -> list[Message]:
    """Where such a template had put it when the tool loop began."""
    system, *rest = messages
    if not (users := [place for place, message in enumerate(rest) if message.role == "user"]):
        return messages
    rest[users[-1]] = replace(rest[users[-1]], content=f"{system.content}\n\n{rest[users[-1]].content}")
    return rest


def _with_system_text(messages: list[Message], text: str) -> list[Message]:
    if messages[0].role == "system":
        return [replace(messages[0], content=f"{messages[0].content}\n\n{text}"), *messages[1:]]
    return [Message("system", text), *messages]
