"""Chat's messages and tools."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Message, Tool, ToolCall
from deployments.json_text import check_depth, read_json
from serve_app.api.body import JsonObject
from serve_app.validation import Lenient

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA = ("image", "audio", "video", "file")


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise ValueError("each part must be an object")
    kind = str(part.get("type") or next((key for key in part if key.startswith(_MEDIA)), "text"))[:40]
    if any(medium in kind for medium in _MEDIA):
        raise ValueError(f"it has a part of the type {kind!r}, and Baton reads only text: no images, audio or files")
    if kind not in _TEXT_KEYS:
        raise ValueError(f"it has a part of the unknown type {kind!r}")
    if not isinstance(text := part.get(_TEXT_KEYS[kind]), str):
        raise ValueError(f"a part of the type {kind!r} needs a string in `{_TEXT_KEYS[kind]}`")
    return text


def _content_text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError("it must be a string or a list of parts")
    return "\n".join(map(_part_text, content))


def _arguments_text(arguments: Any) -> Any:
    if isinstance(arguments, dict):
        check_depth(arguments)
        return json.dumps(arguments, ensure_ascii=False)
    return arguments


def _object_or_broken(arguments: str) -> str:
    """Broken JSON passes: a call that was cut off must not fail every later turn."""
    value: Any = {}
    with suppress(ValueError):
        value = read_json(arguments)
    if value is None or not arguments.strip():
        return "{}"
    if not isinstance(value, dict):
        raise ValueError("it must be a JSON object")
    return arguments


class CalledFunction(Lenient):
    name: str = Field(min_length=1)
    arguments: Annotated[str, BeforeValidator(_arguments_text), AfterValidator(_object_or_broken)] = "{}"


class ChatToolCall(Lenient):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, PlainValidator(_content_text)] = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None
    audio: Any = None
    function_call: Any = None

    def neutral(self, index: int) -> Message:
        def wrong(field: str, problem: str) -> InvalidRequest:
            return InvalidRequest(f"`messages[{index}].{field}` {problem}.", f"messages[{index}].{field}")

        if self.content is None and self.role not in ("assistant", "tool"):
            raise wrong("content", f"is required in a {self.role} message")
        if self.role == "tool" and self.tool_call_id is None:
            raise wrong("tool_call_id", "is required in a tool message")
        if self.tool_calls and self.role != "assistant":
            raise wrong("tool_calls", "belongs in an assistant message")
        if self.audio:
            raise wrong("audio", "is not supported: Baton reads only text")
        if self.function_call:
            raise wrong("function_call", "is not supported. Use `tool_calls`")
        return Message(
            role="system" if self.role == "developer" else self.role,
            content=self.content or self.refusal or "",
            name=self.name,
            reasoning=self.reasoning or self.reasoning_content,
            tool_calls=[
                ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls or ()
            ],
            tool_call_id=self.tool_call_id,
        )


class Function(Lenient):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: JsonObject | None = None
    strict: bool = False


class ChatTool(Lenient):
    type: Literal["function"] = "function"
    function: Function

    def neutral(self) -> Tool:
        function = self.function
        return Tool(
            function.name,
            function.description,
            function.parameters or {"type": "object", "properties": {}},
            function.strict,
        )
