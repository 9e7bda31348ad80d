"""Chat's messages."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PlainValidator, ValidationInfo, model_validator

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.media import Part, text_of
from deployments.contracts.request import Message, ToolCall
from serve_app.api.common.calls import Arguments
from serve_app.api.common.content import (
    as_question,
    content_text,
    may_have_notice,
    open_question,
    read_content,
    refuse_other_media,
)
from serve_app.api.common.raw_input import as_arguments
from serve_app.http.body import replaces_media, validated
from serve_app.http.elements import ElementReader, elements_of, parsed
from serve_app.settings.validation import Lenient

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
    reasoning = "\n".join(map(content_text, texts))
    kept = [part for part in parts if _kind(part) not in _PARTS_WITHOUT_TEXT]
    return message | {"content": kept, "reasoning_content": message.get("reasoning_content") or reasoning or None}


class CalledFunction(Lenient):
    name: str = Field(min_length=1)
    arguments: Arguments = "{}"


class ChatToolCall(Lenient):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _custom_as_function(cls, call: Any) -> Any:
        if not isinstance(call, dict) or not isinstance(custom := call.get("custom"), dict):
            return call
        if not isinstance(text := custom.get("input") or "", str):
            raise ValueError("`custom.input` must be a string")
        return call | {"type": "function", "function": {"name": custom.get("name"), "arguments": as_arguments(text)}}


class ChatMessage(Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[list[Part] | None, PlainValidator(lambda content: read_content(content))] = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None
    audio: Any = None
    function_call: CalledFunction | None = None

    _reasoning_apart = model_validator(mode="before")(_with_reasoning_apart)

    def neutral(self, index: int) -> Message:
        def wrong(field: str, problem: str) -> InvalidRequest:
            return InvalidRequest(f"`messages[{index}].{field}` {problem}.", f"messages[{index}].{field}")

        if self.content is None and self.role not in ("assistant", "tool", "function"):
            raise wrong("content", f"is required in a {self.role} message")
        if self.role == "tool" and self.tool_call_id is None:
            raise wrong("tool_call_id", "is required in a tool message")
        if self.tool_calls and self.role != "assistant":
            raise wrong("tool_calls", "belongs in an assistant message")
        if self.audio:
            raise wrong("audio", "is not supported")
        calls = [ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls or ()]
        # The older form has no ids, so the name of the function pairs a call with its result.
        if (older := self.function_call) and self.role == "assistant" and not calls:
            calls = [ToolCall(older.name, older.name, older.arguments)]
        message = Message(
            role="system" if self.role == "developer" else "tool" if self.role == "function" else self.role,
            content=text_of(self.content or ()) or self.refusal or "",
            name=self.name,
            reasoning=self.reasoning or self.reasoning_content,
            tool_calls=calls,
            tool_call_id=(self.name or "") if self.role == "function" else self.tool_call_id,
        )
        if message.role in ("user", "tool") and not all(isinstance(part, str) for part in self.content or ()):
            message.parts = self.content
        return message


def _message(given: Any, index: int) -> Message:
    return validated(ChatMessage, given, under=("messages", index)).neutral(index)


_READER = ElementReader("messages", _message)


def _messages(given: list[Any], info: ValidationInfo) -> list[Message]:
    messages = _READER.read(given)
    place = open_question((place, messages[place].role) for place in reversed(range(len(messages))))
    if place is not None and not replaces_media(info):
        question, field = messages[place], f"messages[{place}].content"
        if may_have_notice(question.parts or [question.content]):
            refuse_other_media(parsed(given[place], "messages", place)["content"], field)
        messages[place] = as_question(question, field)
    return messages


Messages = Annotated[list[Message], elements_of(ChatMessage), Field(min_length=1), AfterValidator(_messages)]
