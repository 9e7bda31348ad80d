"""Renders a conversation for gpt-oss with the Harmony library. The model's Jinja template gives other prompts."""

import json
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import compress, count
from operator import ne
from sys import getsizeof
from typing import Any, NamedTuple

import openai_harmony as harmony
from msgspec import Struct

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.prompt import Start
from deployments.contracts.request import Conversation, Message, Tool, ToolCall
from deployments.families.harmony import CONSTRAIN, FUNCTIONS, PYTHON
from deployments.model.harmony_tokenizer import HarmonyTokenizer
from deployments.model.loading import Model
from deployments.preprocess.conversations import Extended
from deployments.preprocess.history import answered_calls, next_call_index
from deployments.preprocess.shown_tools import shown
from deployments.preprocess.thinking import template_variables
from deployments.preprocess.token_cache import CachedEncoder
from deployments.preprocess.tool_text import arguments_of
from deployments.runtime.deadline import check_deadline
from deployments.runtime.memory import Cache, digest_of, size_of

_EFFORTS = {
    **dict.fromkeys(("none", "minimal", "low"), harmony.ReasoningEffort.LOW),  # Its reasoning cannot be turned off.
    "medium": harmony.ReasoningEffort.MEDIUM,
    **dict.fromkeys(("high", "xhigh", "max"), harmony.ReasoningEffort.HIGH),
}


class _Header(NamedTuple):
    role: harmony.Role
    name: str | None = None
    channel: str | None = None
    recipient: str | None = None
    content_type: str | None = None

    def message(self) -> harmony.Message:
        author = harmony.Author(role=self.role, name=self.name)
        return harmony.Message(
            author=author, content=[], channel=self.channel, recipient=self.recipient, content_type=self.content_type
        )


def _system(variables: dict[str, Any], native: dict[str, str]) -> harmony.Message:
    effort = variables.get("reasoning_effort", "low" if variables.get("enable_thinking") is False else "medium")
    if not isinstance(effort, str) or effort not in _EFFORTS:
        raise InvalidRequest(f"`reasoning_effort` must be one of {', '.join(_EFFORTS)}.", "reasoning_effort")
    content = harmony.SystemContent.new().with_reasoning_effort(_EFFORTS[effort])
    if identity := variables.get("model_identity"):
        content = content.with_model_identity(str(identity))
    if date := variables.get("current_date"):
        content = content.with_conversation_start_date(str(date))
    if set(native.values()) - {PYTHON}:
        content = content.with_browser_tool()
    if PYTHON in native.values():
        content = content.with_python_tool()
    return harmony.Message.from_role_and_content(harmony.Role.SYSTEM, content)


def _developer(instructions: list[str], conversation: Conversation, functions: list[Tool]) -> list[harmony.Message]:
    if (form := conversation.format) is not None and form.kind == "json_schema":
        schema = json.dumps(form.value, ensure_ascii=False, separators=(",", ":"))
        instructions = [*instructions, f"# Response Formats\n\n## {form.name or 'answer'}\n\n{schema}"]
    content = harmony.DeveloperContent.new()
    if text := "\n\n".join(filter(None, instructions)):
        content = content.with_instructions(text)
    if tools := [harmony.ToolDescription.new(t.name, t.description, t.parameters) for t in functions]:
        content = content.with_function_tools(tools)
    return [harmony.Message.from_role_and_content(harmony.Role.DEVELOPER, content)] if text or tools else []


def _turns(messages: list[Message], is_open: bool, native: dict[str, str]) -> Iterator[tuple[_Header, str]]:
    """Yield the header and the body of each Harmony message."""
    answered = answered_calls(messages)
    finished = messages[:-1] if is_open else messages
    answers = [
        place for place, message in enumerate(finished) if message.role == "assistant" and not message.tool_calls
    ]
    for place, message in enumerate(messages):
        if message.role == "assistant":
            # Only the reasoning of the tool loop in progress is kept.
            yield from _assistant(message, native, keep_reasoning=not answers or place > answers[-1])
        elif message.role == "tool":
            call = messages[answered[place][0]].tool_calls[answered[place][1]] if place in answered else None
            name = call.name if call else message.name or "unknown"
            author, channel = (native[name], "analysis") if name in native else (FUNCTIONS + name, "commentary")
            yield _Header(harmony.Role.TOOL, author, channel=channel, recipient="assistant"), message.content
        elif message.role == "system":
            yield _Header(harmony.Role.DEVELOPER), f"# Instructions\n\n{message.content}"
        else:
            yield _Header(harmony.Role.USER, message.name or None), message.content


def _assistant(message: Message, native: dict[str, str], keep_reasoning: bool) -> Iterator[tuple[_Header, str]]:
    role = harmony.Role.ASSISTANT
    if message.reasoning and keep_reasoning:
        yield _Header(role, channel="analysis"), message.reasoning
    if message.content or not message.tool_calls:
        yield _Header(role, channel="commentary" if message.tool_calls else "final"), message.content
    for call in message.tool_calls:
        yield _call(call, native.get(call.name))


def _call(call: ToolCall, native: str | None) -> tuple[_Header, str]:
    role = harmony.Role.ASSISTANT
    if native == PYTHON:
        code = arguments_of(call).get("code", call.arguments)
        return _Header(role, channel="analysis", recipient=PYTHON, content_type="code"), str(code)
    channel, recipient = ("analysis", native) if native else ("commentary", FUNCTIONS + call.name)
    return _Header(role, channel=channel, recipient=recipient, content_type=f"{CONSTRAIN}json"), call.arguments


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # The library panics on some input, such as a huge run of spaces. That exception's class cannot be imported.
        if isinstance(error, ValueError | RuntimeError) or type(error).__name__ == "PanicException":
            raise InvalidRequest(f"Harmony cannot render the conversation: {str(error)[:200]}", "messages") from None
        raise


class _State(Struct):
    """A conversation's last turn."""

    head: "array[int]"
    turns: list[tuple[_Header, str]]
    token_ids: "array[int]"
    ends: "array[int]"
    """How many tokens the head has, and then how many lead up to the end of each of `turns`."""
    sizes: "array[int]"
    """The bytes that each of `turns` takes."""


class HarmonyRenderer:
    """Builds a prompt from token ids. A client's text is never searched for markers, so it needs no `Guard`."""

    def __init__(self, model: Model) -> None:
        tokenizer = model.tokenizer
        assert isinstance(tokenizer, HarmonyTokenizer)
        self._model = model
        self._tokenizer = tokenizer
        self._bodies = CachedEncoder(tokenizer)
        # The library takes as long over one header as over a page of text, and an agent's history has hundreds.
        self._headers: Cache[bytes, array[int]] = Cache("harmony_headers")
        self._tools: Cache[bytes, Tool] = Cache("rendered_tools")

    def render(self, conversation: Conversation) -> str:
        return self._tokenizer.decode(self.encode(conversation)[0].tolist())

    def encode(self, conversation: Conversation) -> tuple["array[int]", Start]:
        return self.extend(conversation, None)[:2]

    def extend(self, conversation: Conversation, last: _State | None) -> Extended:
        with _refusals():
            head, turns = self._head_and_turns(conversation)
            if last is None or last.head != head:
                last = _State(head, [], head, array("q", [len(head)]), array("q"))
            same = next(compress(count(), map(ne, turns, last.turns)), min(len(turns), len(last.turns)))
            # A new head is no part of the last turn, whatever it has in common with the old one.
            kept_tokens = last.ends[same] if same else 0
            ends, sizes, token_ids = last.ends[: same + 1], last.sizes[:same], last.token_ids[: last.ends[same]]
            for header, body in turns[same:]:
                check_deadline()
                # The library holds the GIL for a whole call, so bodies are encoded separately and in chunks.
                frame = self._header(header)
                token_ids += frame[:-1] + self._bodies.encode_literal(body) + frame[-1:]
                ends.append(len(token_ids))
                sizes.append(size_of((header, body)))
        if conversation.ending == "open_turn":
            token_ids.pop()
        elif conversation.ending == "new_turn":
            token_ids.extend(self._tokenizer.encode("<|start|>assistant"))
        state = _State(head, last.turns[:same] + turns[same:], token_ids, ends, sizes)
        size = sum(sizes) + sum(map(getsizeof, (head, state.turns, token_ids, ends, sizes)))
        start: Start = "content" if conversation.ending == "open_turn" else "either"
        return Extended(token_ids, start, kept_tokens, state, size, next_call_index(conversation.messages))

    def _head_and_turns(self, conversation: Conversation) -> tuple["array[int]", list[tuple[_Header, str]]]:
        messages = conversation.messages
        first = next((place for place, message in enumerate(messages) if message.role != "system"), len(messages))
        native = {tool.name: tool.native for tool in conversation.tools if tool.native}
        variables = template_variables(self._model, conversation)
        instructions = [message.content for message in messages[:first]]

        def render_head() -> list[int]:
            functions = [self._shown(tool) for tool in conversation.tools if not tool.native]
            head = [_system(variables, native), *_developer(instructions, conversation, functions)]
            return self._tokenizer.encoding.render_conversation(harmony.Conversation.from_messages(head))

        head = self._cached((variables, instructions, conversation.tools, conversation.format), render_head)
        return head, list(_turns(messages[first:], conversation.ending == "open_turn", native))

    def _shown(self, tool: Tool) -> Tool:
        def declare(probe: Tool) -> str:
            [message] = _developer([], Conversation(messages=[]), [probe])
            return self._tokenizer.decode(self._tokenizer.encoding.render(message))

        if (known := self._tools.get(key := digest_of(tool))) is None:
            self._tools.put(key, known := shown(tool, declare))
        return known

    def _header(self, header: _Header) -> "array[int]":
        return self._cached(header, lambda: self._tokenizer.encoding.render(header.message()))

    def _cached(self, basis: tuple[Any, ...], render: Callable[[], list[int]]) -> "array[int]":
        if (token_ids := self._headers.get(key := digest_of(basis))) is None:
            self._headers.put(key, token_ids := array("i", render()))
        return token_ids
