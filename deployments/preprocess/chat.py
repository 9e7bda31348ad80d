"""Renders a conversation with the model's Jinja chat template, and tokenizes the result."""

from array import array
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from msgspec import Struct

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.prompt import Start
from deployments.contracts.request import Conversation, Message, Tool
from deployments.model.loading import Model
from deployments.preprocess.capabilities import load_template, shows_images
from deployments.preprocess.conversations import Extended
from deployments.preprocess.guard import Guard, unguarded
from deployments.preprocess.history import next_call_index
from deployments.preprocess.loop_resume import Rendered
from deployments.preprocess.messages import AdaptedHead, Entry, MessageAdapter
from deployments.preprocess.prompt_encoder import Encoded, PromptEncoder
from deployments.preprocess.shown_tools import shown
from deployments.preprocess.template import Template
from deployments.preprocess.thinking import template_variables
from deployments.runtime.memory import Cache, digest_of, size_of
from deployments.vision import load_processor

_OPEN_TURN_END = "\udbfe"
"""Marks the end of a message that the model is to continue. Like `GUARD`, it cannot occur in a client's text."""
_END_CHARACTERS = 200


@dataclass(frozen=True)
class _LoadedTemplate:
    template: Template
    adapter: MessageAdapter
    knows_tools: bool
    shows_whole_schemas: bool


class _Tools(Struct):
    key: bytes
    entries: list[dict[str, Any]]
    variables: dict[str, Any]
    """The guarded variables that declare them, if the template knows tools."""


_NO_TOOLS = _Tools(b"", [], {})


class _State(Struct):
    """What the three steps from messages to token ids left of a conversation's last turn."""

    tools_key: bytes
    head: AdaptedHead | None
    rendered: Rendered
    encoded: Encoded


def _template_tool(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


class ChatRenderer:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._encoder = PromptEncoder(model.tokenizer)
        self._tools: Cache[bytes, _Tools] = Cache("rendered_tools")
        added, family = model.tokenizer.added, model.family
        special = [spelling for spelling, token_id in added.items() if token_id in model.tokenizer.special_ids]
        if processor := load_processor(model):  # Its tokens need not be special ones.
            special += self._encoder.added_tokens_in(processor.tokens((2, 2)))
        markers = [] if model.spec.trust_markers else [m for m in family.markers + family.inner_tokens if m in added]
        self._guard = Guard(special)
        untrusted_guard = Guard(special + markers)
        self._templates: dict[str, _LoadedTemplate] = {}
        is_fallback = model.spec.recognised_by == "fallback"
        for name in model.templates.keys() & {"default", "tool_use"}:
            if name == "tool_use" and is_fallback and "default" in model.templates:
                continue
            template, capabilities = load_template(model, name)
            if is_fallback:  # The template would ask for calls in a form that cannot be read.
                capabilities = replace(capabilities, tools=False, arguments=None)
            in_results = bool(processor and shows_images(template, capabilities, processor.image_token, "tool"))
            adapter = MessageAdapter(
                capabilities, model.calls, self._guard, untrusted_guard, family.reasoning, in_results
            )
            is_whole = capabilities.whole_schemas or not capabilities.tools
            self._templates[name] = _LoadedTemplate(template, adapter, capabilities.tools, is_whole)

    def in_order(self, conversation: Conversation) -> list[Message]:
        return self._template(conversation).adapter.in_order(conversation.messages)

    def render(self, conversation: Conversation) -> str:
        return unguarded(self._guarded_text(conversation))

    def encode(self, conversation: Conversation) -> tuple["array[int]", Start]:
        text = self._guarded_text(conversation)
        return self._encoder.encode(text), self._start(text, conversation)

    def extend(self, conversation: Conversation, last: _State | None) -> Extended:
        loaded, tools = self._template_and_tools(conversation)
        last = last if last and last.tools_key == tools.key else None
        entries, head = loaded.adapter.extend(conversation.messages, tools.entries, last.head if last else None)
        variables = self._variables(conversation, entries, tools)
        rendered = loaded.template.extend(variables, last.rendered if last else None)
        encoded = self._encoder.extend(rendered.parts, last.encoded if last else None)
        counted = [*(head.entries if head else ()), *tools.variables.values()]
        size = (head.size if head else 0) + size_of(rendered.loops, without=counted) + encoded.size()
        end = "".join([part[-_END_CHARACTERS:] for part in rendered.parts[-_END_CHARACTERS:]])
        state = _State(tools.key, head, rendered, encoded)
        done, calls = (len(head.messages), head.next_call) if head else (0, 0)
        start, calls = self._start(end, conversation), next_call_index(conversation.messages[done:], calls)
        return Extended(encoded.token_ids, start, encoded.kept_tokens, state, size, calls)

    def _start(self, text: str, conversation: Conversation) -> Start:
        """Decide whether the reply starts inside reasoning.

        Only the end of the prompt is examined, because the history and users' text can hold the same markers.
        """
        family, end = self._model.family, text[-_END_CHARACTERS:].rstrip()
        if family.answer.opener and end.endswith(family.answer.opener):
            return "content"
        if (reasoning := family.reasoning) is None:
            return "either" if family.layout != "inline" and conversation.ending != "open_turn" else "content"
        if end.endswith((reasoning.opener, reasoning.opener + reasoning.label)):
            return "reasoning"
        if conversation.ending == "open_turn":
            own = conversation.messages[-1].content
            return (
                "reasoning" if own.lstrip().startswith(reasoning.opener) and reasoning.closer not in own else "content"
            )
        # A built-in family may have models that do not reason. Any other describes one model.
        can_think = self._model.spec.description is not None or reasoning.closer in self._model.template_text
        return "either" if can_think and not end.endswith(reasoning.closer) else "content"

    def _template(self, conversation: Conversation) -> _LoadedTemplate:
        name = "tool_use" if conversation.tools and "tool_use" in self._templates else "default"
        if (loaded := self._templates.get(name)) is None:
            raise InvalidRequest(
                f"The model {self._model.spec.name!r} has no chat template. "
                "Send it plain prompts, or set its `chat_template`.",
                "messages",
            )
        return loaded

    def _template_and_tools(self, conversation: Conversation) -> tuple[_LoadedTemplate, _Tools]:
        loaded = self._template(conversation)
        if not conversation.tools:
            return loaded, _NO_TOOLS
        if (tools := self._tools.get(key := digest_of(conversation.tools))) is None:
            declare = None if loaded.shows_whole_schemas else partial(self._declaration, loaded.template)
            entries = [_template_tool(shown(tool, declare)) for tool in conversation.tools]
            tools = _Tools(key, entries, self._guard.value(self._tool_variables(entries)) if loaded.knows_tools else {})
            self._tools.put(key, tools, size_of(tools, is_sent=True))
        return loaded, tools

    def _tool_variables(self, entries: list[dict[str, Any]]) -> dict[str, Any]:
        declare = self._model.family.tool_variables
        return declare(entries, self._model.template_text) if declare else {"tools": entries}

    def _declaration(self, template: Template, tool: Tool) -> str:
        messages = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "Hi"}]
        variables = {"messages": messages, "add_generation_prompt": True}
        return template.render(variables | self._tool_variables([_template_tool(tool)]))

    def _variables(self, conversation: Conversation, entries: list[Entry], tools: _Tools) -> dict[str, Any]:
        variables = template_variables(self._model, conversation)
        variables |= {key: self._guard.value(value) for key, value in conversation.template_kwargs.items()}
        variables |= tools.variables
        return variables | {"messages": entries, "add_generation_prompt": conversation.ending == "new_turn"}

    def _guarded_text(self, conversation: Conversation) -> str:
        loaded, tools = self._template_and_tools(conversation)
        messages = loaded.adapter.adapt(conversation.messages, tools.entries)
        if conversation.ending == "open_turn":
            last = messages[-1]
            if isinstance(last["content"], list) and "text" not in last["content"][-1]:
                last["content"].append({"type": "text", "text": ""})
            holder, key = (last, "content") if isinstance(last["content"], str) else (last["content"][-1], "text")
            holder[key] += _OPEN_TURN_END + " "
        text = loaded.template.render(self._variables(conversation, messages, tools))
        return _cut_open(text) if conversation.ending == "open_turn" else text


def _cut_open(text: str) -> str:
    """Drop what the template wrote after the last message's text, so that the model continues that message."""
    before, cut, after = text.partition(_OPEN_TURN_END)
    if not cut:
        raise InvalidRequest("The chat template leaves out the last message, so it cannot be continued.", "messages")
    # If the template trimmed the space after the marker, it would also have trimmed the message's own whitespace.
    return before if after.startswith(" ") else before.rstrip()
