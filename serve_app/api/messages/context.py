"""Anthropic's context editing: clearing old tool results and reasoning, and compaction."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import BeforeValidator, Field

from deployments.contracts.request import Conversation, Message
from deployments.preprocess.history import answered_calls
from serve_app.events import Fields
from serve_app.settings.validation import Lenient

Count = Callable[[Conversation], Awaitable[int]]

MAX_EDITS = 8
CLEARED = "[This result was cleared to save room.]"


class _Amount(Lenient):
    value: int = Field(ge=0)


class _Trigger(_Amount):
    type: Literal["input_tokens", "tool_uses"] = "input_tokens"


class ClearToolUses(Lenient):
    type: Literal["clear_tool_uses_20250919"]
    trigger: _Trigger = _Trigger(value=100_000)
    keep: _Amount = _Amount(value=3)
    clear_at_least: _Amount = _Amount(value=0)
    exclude_tools: list[str] = Field(default_factory=list)
    clear_tool_inputs: bool | list[str] = False

    async def is_due(self, conversation: Conversation, count: Count) -> bool:
        if self.trigger.type == "tool_uses":
            return sum(len(message.tool_calls) for message in conversation.messages) > self.trigger.value
        return await count(conversation) > self.trigger.value

    def cleared(self, messages: list[Message]) -> tuple[list[Message], Fields]:
        excluded = set(self.exclude_tools)
        with_input = set(self.clear_tool_inputs) if isinstance(self.clear_tool_inputs, list) else set()
        answered, edited, total = list(answered_calls(messages).items()), list(messages), 0
        for place, (turn, position) in answered[: max(len(answered) - self.keep.value, 0)]:
            if (call := messages[turn].tool_calls[position]).name in excluded:
                continue
            edited[place], total = replace(messages[place], content=CLEARED, parts=None), total + 1
            if self.clear_tool_inputs is True or call.name in with_input:
                if edited[turn] is messages[turn]:
                    edited[turn] = replace(messages[turn], tool_calls=list(messages[turn].tool_calls))
                edited[turn].tool_calls[position] = replace(call, arguments="{}")
        return edited, {"cleared_tool_uses": total} if total else {}


def _kept_turns(keep: Any) -> Any:
    return None if keep == "all" or (isinstance(keep, dict) and keep.get("type") == "all") else keep


class ClearThinking(Lenient):
    type: Literal["clear_thinking_20251015"]
    keep: Annotated[_Amount | None, BeforeValidator(_kept_turns)] = _Amount(value=1)

    async def is_due(self, conversation: Conversation, count: Count) -> bool:
        return self.keep is not None

    def cleared(self, messages: list[Message]) -> tuple[list[Message], Fields]:
        """A turn is all that the assistant writes between two of the user's messages, tool loop included."""
        assert self.keep is not None
        edited, turns, is_counted = list(messages), 0, False
        for place, message in reversed(list(enumerate(messages))):
            is_counted = is_counted and message.role != "user"
            if message.reasoning:
                turns, is_counted = turns + (not is_counted), True
                edited[place] = replace(message, reasoning=None) if turns > self.keep.value else message
        return edited, {"cleared_thinking_turns": turns - self.keep.value} if turns > self.keep.value else {}


class Compact(Lenient):
    type: Literal["compact_20260112"]
    trigger: _Amount = _Amount(value=150_000)
    instructions: str | None = None
    pause_after_compaction: bool = False


class Summarize(Lenient):
    type: Literal["summarize"]
    instructions: str | None = None


class ContextManagement(Lenient):
    edits: list[Annotated[ClearToolUses | ClearThinking | Compact, Field(discriminator="type")]] = Field(
        default_factory=list, max_length=MAX_EDITS
    )

    @property
    def compact(self) -> Compact | None:
        return next((edit for edit in self.edits if isinstance(edit, Compact)), None)


@dataclass
class Edited:
    conversation: Conversation
    applied: list[Fields] = field(default_factory=list)

    @property
    def cleared_tokens(self) -> int:
        return sum(edit["cleared_input_tokens"] for edit in self.applied)


async def cleared(conversation: Conversation, management: ContextManagement | None, count: Count) -> Edited:
    """Applies the edits that clear something, in their order. Tokens are counted only where an edit needs that."""
    result = Edited(conversation)
    for edit in management.edits if management else ():
        if isinstance(edit, Compact) or not await edit.is_due(result.conversation, count):
            continue
        messages, report = edit.cleared(result.conversation.messages)
        if report:
            shorter = replace(result.conversation, messages=messages)
            saved = max(await count(result.conversation) - await count(shorter), 0)
            if isinstance(edit, ClearThinking) or saved >= edit.clear_at_least.value:
                result.conversation = shorter
                result.applied.append({"type": edit.type, **report, "cleared_input_tokens": saved})
    return result
