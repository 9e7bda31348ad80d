"""Chat's messages and tools."""

from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PlainValidator, ValidationInfo, model_validator

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Message, Tool, ToolCall
from serve_app.api.common.calls import Arguments, schema_or_empty
from serve_app.api.common.content import content_text
from serve_app.http.body import MAX_TOOLS, Schema, replaces_media, validated
from serve_app.http.elements import ElementReader, elements_of
from serve_app.settings.application import Settings
from serve_app.settings.validation import Lenient


def _content_text(content: Any, info: ValidationInfo) -> str:
    # Media in a tool's result is always replaced, so that one screenshot does not fail every later turn.
    return content_text(content, info.data.get("role") == "tool" or replaces_media(info))


_REASONING_PARTS = ("thinking", "reasoning")
_PARTS_WITHOUT_TEXT = (*_REASONING_PARTS, "redacted_thinking", "tool_call", "tool_use", "function_call")


def _kind(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None


def _with_reasoning_apart(message: Any) -> Any:
    """Frameworks send an assistant's reasoning and calls back as parts. The calls are in `tool_calls` as well."""
    if not isinstance(message, dict) or message.get("role") != "assistant":
        return message
    if not isinstance(parts := message.get("content"), list):
        return message
    texts = [part.get(part["type"]) or part.get("text") or "" for part in parts if _kind(part) in _REASONING_PARTS]
    reasoning = "\n".join(content_text(text, replace_media=True) for text in texts)
    kept = [part for part in parts if _kind(part) not in _PARTS_WITHOUT_TEXT]
    return message | {"content": kept, "reasoning_content": message.get("reasoning_content") or reasoning or None}


class CalledFunction(Lenient):
    name: str = Field(min_length=1)
    arguments: Arguments = "{}"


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

    _reasoning_apart = model_validator(mode="before")(_with_reasoning_apart)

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
    parameters: Schema | None = None
    strict: bool = False


class ChatTool(Lenient):
    type: Literal["function"] = "function"
    function: Function

    def neutral(self) -> Tool:
        function = self.function
        return Tool(
            function.name,
            function.description,
            schema_or_empty(function.parameters),
            function.strict,
        )


def _message(settings: Settings, given: Any, index: int) -> Message:
    return validated(ChatMessage, given, settings, under=("messages", index)).neutral(index)


def _tool(given: Any, index: int) -> Tool:
    return validated(ChatTool, given, under=("tools", index)).neutral()


_MESSAGE_READERS = {
    replace_media: ElementReader("messages", partial(_message, Settings.model_construct(replace_media=replace_media)))
    for replace_media in (False, True)
}
_TOOL_READER = ElementReader("tools", _tool, cache_name="tools")

Messages = Annotated[
    list[Message],
    elements_of(ChatMessage),
    Field(min_length=1),
    AfterValidator(lambda given, info: _MESSAGE_READERS[replaces_media(info)].read(given)),
]
Tools = Annotated[list[Tool], elements_of(ChatTool), Field(max_length=MAX_TOOLS), AfterValidator(_TOOL_READER.read)]
