"""Adapts a conversation to what its chat template can express."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from deployments.contracts.request import Message, ToolCall
from deployments.families.base import Reasoning
from deployments.families.calls import Calls
from deployments.preprocess import tool_text
from deployments.preprocess.capabilities import TemplateCapabilities
from deployments.preprocess.guard import Guard
from deployments.preprocess.history import (
    answered_calls,
    next_call_index,
    normalize_history,
    not_run,
    one_call_a_turn,
    results_behind_calls,
    with_every_result,
)
from deployments.preprocess.media.placing import IMAGE_MARK, template_parts, with_images_after_results
from deployments.runtime.deadline import check_deadline
from deployments.runtime.memory import size_of

Entry = dict[str, Any]
"""A message as templates read it."""

_LOOKING = "I will look at the image."
"""What the assistant says between a result and a turn with an image, if the template needs it to say something."""


class AdaptedHead(Struct):
    """The start of a conversation, with the entries that it gets whenever `_stands_alone` holds for the rest."""

    messages: list[Message]
    entries: list[Entry]
    next_call: int
    size: int


def _is_reminder(text: str) -> bool:
    """Claude Code sends notes of its own as the user's text, in these tags."""
    return text.lstrip().startswith("<system-reminder>") and text.rstrip().endswith("</system-reminder>")


def _is_reply(message: Message) -> bool:
    return message.role == "assistant" and bool(message.content or message.tool_calls)


def _stands_alone(messages: list[Message]) -> bool:
    """Whether a conversation's end changes nothing before it: it opens with a reply, and has its results' calls."""
    results = sum(message.role == "tool" for message in messages)
    return bool(messages) and _is_reply(messages[0]) and len(answered_calls(messages)) == results


class MessageAdapter:
    """Rewrites the messages that the template would refuse, drop or move, and leaves all others as they are.

    A client's text is guarded before Baton puts its own markers around it. User messages and tool results, where third
    parties' text arrives, get the stricter `untrusted_guard`.
    """

    def __init__(
        self,
        capabilities: TemplateCapabilities,
        syntax: Calls,
        guard: Guard,
        untrusted_guard: Guard,
        reasoning: Reasoning | None,
        images_in_results: bool = False,
    ) -> None:
        self._images_in_results = images_in_results
        self._reasoning = reasoning
        self._closer_guard = Guard([reasoning.closer] if reasoning else [])
        self._capabilities = capabilities
        self._syntax = syntax
        self._guard = guard
        self._untrusted_guard = untrusted_guard

    def in_order(self, messages: list[Message]) -> list[Message]:
        """The messages in the order in which `adapt` leaves them, which is that of their images in the prompt."""
        return results_behind_calls(messages, self._syntax.ids != "in_name" or not self._capabilities.parallel_calls)

    def extend(
        self, messages: list[Message], tools: list[dict[str, Any]], last: AdaptedHead | None
    ) -> tuple[list[Entry], AdaptedHead | None]:
        """Give the entries of `adapt`, and a head for the next turn. `last` must have been made with the same tools."""
        if self._capabilities.system_needs_last_user:
            return self.adapt(messages, tools), None
        if last and not (_stands_alone(messages[(done := len(last.messages)) :]) and messages[:done] == last.messages):
            last = None
        head = self._longer(last, messages, tools) or last
        if head is None:
            return self.adapt(messages, tools), None
        return head.entries + self.adapt(messages[len(head.messages) :], tools, head), head

    def _longer(
        self, last: AdaptedHead | None, messages: list[Message], tools: list[dict[str, Any]]
    ) -> AdaptedHead | None:
        """The head that reaches up to the last reply, if the conversation can be cut there."""
        head = last or AdaptedHead([], [], 0, 0)
        done = len(head.messages)
        cut = next((place for place in range(len(messages) - 1, done, -1) if _is_reply(messages[place])), None)
        if cut is None or not _stands_alone(messages[cut:]):
            return None
        new = messages[done:cut]
        entries = self.adapt(new, tools, last)
        # A reply could be joined to another before it, and what follows the system messages decides how they are read.
        if entries[-1]["role"] not in ("user", "tool") or new[-1].role not in ("user", "tool"):
            return None
        next_call, size = next_call_index(new, head.next_call), head.size + size_of((new, entries))
        return AdaptedHead(head.messages + new, head.entries + entries, next_call, size)

    def adapt(
        self, messages: list[Message], tools: list[dict[str, Any]], head: AdaptedHead | None = None
    ) -> list[Entry]:
        """Adapt a whole conversation, or the messages that follow `head`."""
        capabilities = self._capabilities
        messages = self._acceptable(normalize_history(messages, self._syntax, head.next_call if head else 0), head)
        if capabilities.arguments and not capabilities.parallel_calls:
            messages = one_call_a_turn(messages)
        if capabilities.arguments and not self._images_in_results:
            messages = with_images_after_results(messages)
        messages = list(map(self._guarded, messages))
        if tools and not capabilities.tools and head is None:
            messages = _with_system_text(messages, tool_text.declarations(self._guard.value(tools), self._syntax))
        elif tools and capabilities.tools_need_system and head is None and messages[0].role != "system":
            messages = [Message("system", ""), *messages]
        adapted = self._in_turns(messages)
        if not capabilities.text_with_calls:
            adapted = _with_text_behind_calls(adapted)
        if capabilities.system_needs_last_user and adapted[0].role == "system" and adapted[-1].role != "user":
            adapted = _with_system_in_last_user(adapted)
        return list(map(self._entry, adapted))

    def _in_turns(self, messages: list[Message]) -> list[Message]:
        """Join the messages that the template would not take one after the other."""
        capabilities = self._capabilities
        adapted: list[Message] = []
        for message, own_role in self._with_known_roles(messages):
            check_deadline()
            # A reminder between two rounds of a tool loop is no new question, so it must not cost the loop's reasoning.
            is_reminder = capabilities.user_ends_tool_loop and (own_role == "system" or _is_reminder(message.content))
            follows_result = bool(adapted) and (adapted[-1].role, message.role) == ("tool", "user")
            if follows_result and not self._images_in_results and IMAGE_MARK in message.content:
                adapted += [message] if capabilities.user_after_result else [Message("assistant", _LOOKING), message]
            elif follows_result and (is_reminder or not capabilities.user_after_result):
                adapted[-1] = replace(adapted[-1], content=f"{adapted[-1].content}\n\n{message.content}")
            elif adapted and self._must_join(last := adapted[-1], message, own_role == "tool"):
                content = "\n\n".join(text for text in (last.content, message.content) if text)
                adapted[-1] = replace(message, content=content, reasoning=message.reasoning or last.reasoning)
            else:
                adapted.append(message)
        return adapted

    def _acceptable(self, messages: list[Message], head: AdaptedHead | None) -> list[Message]:
        """Repair the history, so that one reply that was empty or cut off does not fail every later turn."""
        capabilities = self._capabilities
        if capabilities.arguments and not capabilities.user_after_result:
            messages = with_every_result(messages)
        if not capabilities.empty_assistant:
            messages = [m for m in messages[:-1] if m.role != "assistant" or m.content or m.tool_calls] + messages[-1:]
        first = next((place for place, message in enumerate(messages) if message.role != "system"), len(messages))
        role = messages[first].role if first < len(messages) else None
        is_refused = (role == "assistant" and not capabilities.assistant_first) or not capabilities.no_user
        if head is None and role != "user" and is_refused:
            messages = [*messages[:first], Message("user", ""), *messages[first:]]
        return messages

    def _guarded(self, message: Message) -> Message:
        check_deadline()
        guard = (self._untrusted_guard if message.role in ("user", "tool") else self._guard).value
        content = guard(message.content)
        if message.role == "assistant" and (form := self._reasoning) and form.closer in content:
            # Templates take all text before this marker for reasoning, and drop it. Mostly the answer only quotes it.
            has_block = content.lstrip().startswith(form.opener)
            start = content.index(form.closer) + len(form.closer) if has_block else 0
            content = content[:start] + self._closer_guard.text(content[start:])
        return replace(message, content=content, name=guard(message.name))

    def _with_known_roles(self, messages: list[Message]) -> Iterator[tuple[Message, str]]:
        """Yield each message in a role that the template renders in place, with the role that it had."""
        system, knows_calls = self._capabilities.system, self._capabilities.arguments is not None
        answered = None if self._capabilities.result_without_call else answered_calls(messages)
        leading = True
        for place, message in enumerate(messages):
            leading = leading and message.role == "system"
            if message.role == "system" and system != "anywhere" and (not leading or system == "none"):
                # Moving it to the top instead would change the prompt's start, and so spoil the prefix cache.
                yield Message("user", message.content), "system"
            elif message.role == "tool" and not (knows_calls and (answered is None or place in answered)):
                yield Message("user", tool_text.result(message.content)), "tool"
            elif message.tool_calls and not knows_calls:
                guard = self._guard.value
                calls = [(guard(call.name), guard(tool_text.arguments_of(call))) for call in message.tool_calls]
                yield (
                    replace(message, content=tool_text.with_calls(message.content, calls, self._syntax), tool_calls=[]),
                    message.role,
                )
            else:
                yield message, message.role

    def _must_join(self, last: Message, message: Message, is_result: bool) -> bool:
        if last.role != message.role or message.role == "tool" or last.tool_calls:
            return False
        if message.role == "system":
            return self._capabilities.system == "one"
        return is_result or not self._capabilities.repeated_roles

    def _entry(self, message: Message) -> Entry:
        """Convert a message to a template's mapping, without the empty fields that templates print or fail on."""
        reasoning = self._guard.value(message.reasoning)
        if message.content and message.tool_calls and not self._capabilities.reasoning_text_and_calls:
            reasoning = None
        content: Any = template_parts(message.content) if IMAGE_MARK in message.content else message.content
        if reasoning and self._capabilities.thinking_parts:
            content = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": content}]
        optional = {
            "name": message.name,
            self._capabilities.reasoning_field: reasoning,
            "tool_call_id": self._guard.value(message.tool_call_id),
            "tool_calls": self._guard.value(list(map(self._call_entry, message.tool_calls))),
        }
        return {"role": message.role, "content": content} | {key: item for key, item in optional.items() if item}

    def _call_entry(self, call: ToolCall) -> dict[str, Any]:
        check_deadline()
        arguments = call.arguments if self._capabilities.arguments == "string" else tool_text.arguments_of(call)
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _with_text_behind_calls(messages: list[Message]) -> list[Message]:
    """Move the text of a turn with calls into the next message. As a turn of its own, it would teach stopping."""
    moved = list(messages)
    if (last := messages[-1]).content:
        moved += map(not_run, last.tool_calls)
    for place, message in enumerate(messages):
        if message.tool_calls and (text := moved[place].content):
            following = moved[place + 1]
            moved[place] = replace(message, content="")
            moved[place + 1] = replace(following, content=f"(Said with the call: {text})\n{following.content}")
    return moved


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
