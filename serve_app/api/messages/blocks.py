"""Reading the content blocks of one of Anthropic's turns. The result does not depend on the other turns."""

import json
import re
from typing import Any, Literal

from msgspec import Struct, field
from pydantic import Field

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.json_text import check_depth
from deployments.contracts.media import Part, text_of
from deployments.contracts.request import Message, ToolCall
from serve_app.access.sealing import Sealer, is_sealed
from serve_app.api.common.content import TurnTexts, foreign_text, parts_of, read_part
from serve_app.api.common.field_types import Effort
from serve_app.api.messages.tools import ToolChange, declared_tool
from serve_app.http.body import JsonObject, validated
from serve_app.settings.validation import Lenient, field_path

Location = tuple[str | int, ...]

# Claude Code begins its system prompt with a billing line that differs between conversations. It is removed, because it
# would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_FOREIGN_BLOCK = re.compile(r"(server|mcp)_tool_use|\w+_tool_result|browser_state|container_upload")
_WITHOUT_TEXT = ("redacted_thinking", "fallback", "mcp_tool_listing")
_TOOL_CHANGES = ("tool_addition", "tool_removal")


class _TurnConfig(Lenient):
    effort: Effort | None = None


class Turn(Lenient):
    role: Literal["user", "assistant", "system"]
    content: Any = Field(default_factory=list)
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: _TurnConfig = _TurnConfig()


class _ChangedTool(Lenient):
    type: Literal["tool_reference", "tool_definition"]
    name: str = ""
    definition: JsonObject | None = None


class _ToolChange(Lenient):
    type: Literal["tool_addition", "tool_removal"]
    tool: _ChangedTool


class _Compaction(Lenient):
    content: str = ""
    tool_changes: list[Any] = Field(default_factory=list)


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
    status: str = "completed"


class ReadTurn(Struct):
    role: str = "system"
    message: Message | None = None
    """None if the turn has nothing but results, or is a system turn without text."""
    results: list[Message] = field(default_factory=list)
    """They lack their tools' names, which are in another turn."""
    call_blocks: list[int] = field(default_factory=list)
    """The place of each of the message's calls among the turn's blocks."""
    referenced: dict[str, None] = field(default_factory=dict)
    """The tools that were called or referred to, in that order."""
    tool_changes: list[ToolChange] = field(default_factory=list)
    summary: str | None = None
    """What stands for all earlier turns."""
    is_transient: bool = False
    """Whether the message is shown only until the user's next turn."""
    effort: str | None = None


def wrong(location: Location, problem: str) -> InvalidRequest:
    return InvalidRequest(f"`{field_path(location)}` {problem}.", field_path(location))


def _blocks(content: Any, location: Location) -> list[tuple[Any, str, Location]]:
    try:
        parts = parts_of(content)
    except ValueError as error:
        raise wrong(location, f"is wrong: {error}") from None
    return [(p, str(p.get("type")) if isinstance(p, dict) else "text", (*location, at)) for at, p in enumerate(parts)]


class TurnReader:
    """Reads one turn."""

    def __init__(self, sealer: Sealer, refuses_other_media: bool = False) -> None:
        self._sealer = sealer
        self._refuses_other_media = refuses_other_media
        self._turn = ReadTurn()

    def system(self, content: Any, location: Location) -> ReadTurn:
        texts = [_BILLING_LINE.sub("", text_of(self._parts(*block))) for block in self._own_blocks(content, location)]
        if text := "\n".join(filter(None, texts)):
            self._turn.message = Message("system", text)
        return self._turn

    def turn(self, given: Any, index: int) -> ReadTurn:
        turn = validated(Turn, given, under=("messages", index))
        read = {"system": self.system, "assistant": self._assistant, "user": self._user}[turn.role]
        self._turn.role, self._turn.effort = turn.role, turn.output_config.effort
        self._turn.is_transient = turn.role == "system" and turn.clear_at != "never"
        return read(turn.content, ("messages", index, "content"))

    def _own_blocks(self, content: Any, location: Location) -> list[tuple[Any, str, Location]]:
        """Takes note of the blocks that change the context, and returns the others that still count."""
        others: list[tuple[Any, str, Location]] = []
        for block, kind, at in _blocks(content, location):
            if kind in _TOOL_CHANGES:
                self._change_tools(block, at)
            elif kind == "compaction":
                compaction = validated(_Compaction, block, under=at)
                for place, change in enumerate(compaction.tool_changes):
                    self._change_tools(change, (*at, "tool_changes", place))
                if compaction.content:
                    self._turn.summary, others = compaction.content, []
            elif kind not in _WITHOUT_TEXT:
                others.append((block, kind, at))
        return others

    def _change_tools(self, block: Any, location: Location) -> None:
        change = validated(_ToolChange, block, under=location)
        declared = None
        if change.tool.type == "tool_definition":
            # This turn is cached whatever its place, so the tool cannot name that as its field.
            declared = declared_tool(change.tool.definition, ("messages",))
        name = declared.name if declared else change.tool.name
        self._turn.tool_changes.append(ToolChange(name, change.type == "tool_addition", declared))

    def _user(self, content: Any, location: Location) -> ReadTurn:
        parts: list[Part] = []
        for block, kind, at in self._own_blocks(content, location):
            if kind == "tool_result":
                self._turn.results.append(self._result(validated(_ToolResult, block, under=at), at))
            else:
                parts += self._parts(block, kind, at)
        if parts or not content:
            self._turn.message = Message("user", "").with_parts(parts)
        return self._turn

    def _result(self, result: _ToolResult, location: Location) -> Message:
        parts = self._all_parts(result.content, (*location, "content"))
        first, rest = (parts[0], parts[1:]) if parts and isinstance(parts[0], str) else ("", parts)
        if result.status == "running":
            parts = [f"This call is still running. {first}".rstrip(), *rest]
        elif (result.is_error or result.status == "failed") and "error" not in text_of(parts)[:40].lower():
            parts = [f"Error: {first}", *rest]
        return Message("tool", "", tool_call_id=result.tool_use_id).with_parts(parts)

    def _assistant(self, content: Any, location: Location) -> ReadTurn:
        message, texts = Message("assistant", ""), TurnTexts()
        for block, kind, at in (blocks := self._own_blocks(content, location)):
            if kind == "thinking":
                thinking = validated(_Thinking, block, under=at)
                # A signature that no key can decrypt is left out, as are other servers' signatures and
                # `redacted_thinking`.
                is_hidden = not thinking.thinking and is_sealed(thinking.signature)
                text = self._sealer.open(thinking.signature) if is_hidden else thinking.thinking
                texts.add(message, "reasoning", text)
            elif kind == "tool_use":
                call = validated(_ToolUse, block, under=at)
                message.tool_calls.append(ToolCall(call.id, call.name, json.dumps(call.input, ensure_ascii=False)))
                self._turn.call_blocks.append(int(at[-1]))
                self._turn.referenced[call.name] = None
            else:
                texts.add(message, "content", text_of(self._parts(block, kind, at)))
        texts.finish()
        self._turn.message = message if blocks or self._turn.summary is None else None
        return self._turn

    def _all_parts(self, content: Any, location: Location) -> list[Part]:
        return [part for block in _blocks(content, location) for part in self._parts(*block)]

    def _parts(self, block: Any, kind: str, location: Location) -> list[Part]:
        if kind == "tool_reference" and isinstance(name := block.get("tool_name"), str):
            self._turn.referenced[name] = None
            return [f"The tool {name} can now be called."]
        source = block.get("source") if kind == "document" else None
        is_readable = isinstance(source, dict) and source.get("type") in ("text", "content")
        if (kind == "search_result" or is_readable) and len(location) < 12:
            content = source.get("data", source.get("content")) if source else block.get("content")
            about = [text for key in ("title", "source", "context") if isinstance(text := block.get(key), str)]
            return [*about, *(self._all_parts(content, (*location, "content")) or [""])]
        try:
            if _FOREIGN_BLOCK.fullmatch(kind) or kind in ("thinking", "tool_use", "tool_result"):
                check_depth(block)
                return [foreign_text(block)]
            in_turn = int(location[3]) if location[0] == "messages" else 0
            return read_part(block, in_turn, self._refuses_other_media)
        except ValueError as error:
            raise wrong(location[:-1], f"is wrong: {error}") from None
