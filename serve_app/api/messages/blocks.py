"""Converting Anthropic's turns and content blocks to neutral messages."""

import json
import re
from typing import Any, Literal

from pydantic import Field

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Message, ToolCall
from serve_app.access.sealing import Sealer, is_sealed
from serve_app.api.common.content import joined, part_text, parts_of
from serve_app.http.body import JsonObject, validated
from serve_app.settings.validation import Lenient, field_path

Location = tuple[str | int, ...]

# Claude Code begins its system prompt with a billing line that differs between conversations. It is removed, because it
# would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_HOSTED_BLOCK = re.compile(r"(server|mcp)_tool_use|\w+_tool_result")


class Turn(Lenient):
    role: Literal["user", "assistant", "system"]
    content: Any = Field(default_factory=list)


class _Thinking(Lenient):
    thinking: str = ""
    signature: str = ""


class _ToolUse(Lenient):
    id: str = Field(min_length=1)
    name: str = Field(min_length=1)
    input: JsonObject = Field(default_factory=dict)


class _ToolResult(Lenient):
    tool_use_id: str = Field(min_length=1)
    content: Any = ""
    is_error: bool = False


def _wrong(location: Location, problem: str) -> InvalidRequest:
    return InvalidRequest(f"`{field_path(location)}` {problem}.", field_path(location))


def _blocks(content: Any, location: Location) -> list[tuple[Any, str, Location]]:
    try:
        parts = parts_of(content)
    except ValueError as error:
        raise _wrong(location, f"is wrong: {error}") from None
    return [(p, str(p.get("type")) if isinstance(p, dict) else "text", (*location, at)) for at, p in enumerate(parts)]


class Transcript:
    """Builds the neutral messages from a request's turns, in order."""

    def __init__(self, sealer: Sealer, replace_media: bool, is_strict: bool) -> None:
        """With `is_strict`, every call needs its result and every result its call."""
        self.messages: list[Message] = []
        self.referenced: dict[str, None] = {}
        """The tools that were called or referred to, in that order."""
        self._sealer = sealer
        self._replace_media = replace_media
        self._is_strict = is_strict
        self._calls: dict[str, str] = {}
        self._unanswered: dict[str, Location] = {}
        self._results_end = 0

    def add_system(self, content: Any, location: Location) -> None:
        texts = [_BILLING_LINE.sub("", self._text(*block, self._replace_media)) for block in _blocks(content, location)]
        if text := "\n".join(filter(None, texts)):
            self.messages.append(Message("system", text))

    def add(self, turn: Turn, index: int) -> None:
        location = ("messages", index, "content")
        if turn.role == "system":
            self.add_system(turn.content, location)
        elif turn.role == "assistant":
            self._assistant(turn.content, location)
        else:
            texts = []
            for block, kind, at in (blocks := _blocks(turn.content, location)):
                if kind == "tool_result":
                    self._result(validated(_ToolResult, block, under=at), at)
                else:
                    texts.append(self._text(block, kind, at, self._replace_media))
            if texts or not blocks:
                self.messages.append(Message("user", "\n".join(texts)))

    def check_answered(self) -> None:
        for call_id, location in self._unanswered.items() if self._is_strict else ():
            raise _wrong(location, f"is the call {call_id[:100]!r}, but no `tool_result` for it follows")

    def _assistant(self, content: Any, location: Location) -> None:
        if not self.messages or self.messages[-1].role != "assistant":
            self.check_answered()
            self._calls = {}
            self.messages.append(Message("assistant", ""))
            self._results_end = len(self.messages)
        turn = self.messages[-1]
        for block, kind, at in _blocks(content, location):
            if kind == "thinking":
                thinking = validated(_Thinking, block, under=at)
                # A signature that no key can decrypt is left out, as are other servers' signatures and
                # `redacted_thinking`.
                is_hidden = not thinking.thinking and is_sealed(thinking.signature)
                text = self._sealer.open(thinking.signature) if is_hidden else thinking.thinking
                turn.reasoning = joined(turn.reasoning, text or "") or None
            elif kind == "tool_use":
                call = validated(_ToolUse, block, under=at)
                turn.tool_calls.append(ToolCall(call.id, call.name, json.dumps(call.input, ensure_ascii=False)))
                self._calls[call.id], self._unanswered[call.id] = call.name, at
                self.referenced[call.name] = None
            elif kind != "redacted_thinking" and not _HOSTED_BLOCK.fullmatch(kind):
                turn.content = joined(turn.content, self._text(block, kind, at, self._replace_media))

    def _result(self, result: _ToolResult, location: Location) -> None:
        call_id = result.tool_use_id
        if self._is_strict and call_id not in self._calls:
            raise _wrong(
                (*location, "tool_use_id"), f"is {call_id[:100]!r}, but the turn before has no such `tool_use`"
            )
        self._unanswered.pop(call_id, None)
        text = self._texts(result.content, (*location, "content"), replace_media=True)
        if result.is_error and "error" not in text[:40].lower():
            text = f"Error: {text}"
        # Each result is placed right after its call's turn, whatever the client put in between.
        self._results_end = self._results_end if call_id in self._calls else len(self.messages)
        self.messages.insert(self._results_end, Message("tool", text, self._calls.get(call_id), tool_call_id=call_id))
        self._results_end += 1

    def _texts(self, content: Any, location: Location, replace_media: bool) -> str:
        return "\n".join(self._text(*block, replace_media) for block in _blocks(content, location))

    def _text(self, block: Any, kind: str, location: Location, replace_media: bool) -> str:
        if kind == "tool_reference" and isinstance(name := block.get("tool_name"), str):
            self.referenced[name] = None
            return f"The tool {name} can now be called."
        source = block.get("source") if kind == "document" else None
        is_readable = isinstance(source, dict) and source.get("type") in ("text", "content")
        if (kind == "search_result" or is_readable) and len(location) < 12:
            content = source.get("data", source.get("content")) if source else block.get("content")
            about = [text for key in ("title", "source", "context") if isinstance(text := block.get(key), str)]
            return "\n".join([*about, self._texts(content, (*location, "content"), replace_media)])
        try:
            return part_text(block, replace_media)
        except ValueError as error:
            raise _wrong(location[:-1], f"is wrong: {error}") from None
