"""Reading a Responses request."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import BeforeValidator, Field, SkipValidation

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Constraints, Conversation, Message, Request, Sampling, Truncation
from serve_app.access.sealing import Sealer
from serve_app.api.common.calls import unavailable_note
from serve_app.api.common.content import as_question
from serve_app.api.common.field_types import Metadata, TemplateVariables
from serve_app.api.common.media import refuse_processor_options
from serve_app.api.common.openai.fields import COMMON_UNSUPPORTED, MAX_LOGPROBS, SamplingFields
from serve_app.api.common.unsupported import Unsupported, refuse_unsupported
from serve_app.api.responses.compaction import in_context
from serve_app.api.responses.history import messages_of
from serve_app.api.responses.items import ItemReader
from serve_app.api.responses.other_items import ReasoningUpdate
from serve_app.api.responses.text_format import TextOptions
from serve_app.api.responses.tool_updates import CHANGING_TOOLS, update_tools
from serve_app.api.responses.tools import Toolset
from serve_app.http.body import MAX_TOOLS, validated
from serve_app.settings.validation import Lenient
from serve_app.store import files
from serve_app.store.records import Item, NewResponse
from serve_app.tools.registry import ServerRegistry

UNSUPPORTED: Unsupported = {
    **COMMON_UNSUPPORTED,
    "enable_response_messages": (False,),
    "include_reasoning": (True,),
    "moderation": (),
    "n": (1,),
    "previous_input_messages": ([],),
    "prompt": (),
}


def _as_items(given: Any) -> Any:
    if not isinstance(given, str | list):
        raise ValueError("it must be a string or a list of items")
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


Summary = Literal["auto", "concise", "detailed", "none"]


class _ReasoningOptions(ReasoningUpdate):
    summary: Summary | None = None
    generate_summary: Summary | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class _CacheOptions(Lenient):
    prewarm: bool = False


class _Compaction(Lenient):
    type: Literal["compaction"]
    compact_threshold: int = Field(2**31, ge=1)


class ResponsesBody(SamplingFields):
    input: Annotated[list[Any], BeforeValidator(_as_items, json_schema_input_type=str | list[Any])] = Field(
        default_factory=list
    )
    instructions: str | None = None
    previous_response_id: str | None = None
    conversation: Annotated[str, BeforeValidator(lambda v: v.get("id") if isinstance(v, dict) else v)] | None = None
    store: bool | None = None
    background: bool = False
    generate: bool = True
    prompt_cache_options: _CacheOptions = _CacheOptions()
    context_management: list[_Compaction] = Field(default_factory=list, max_length=1)

    tools: list[SkipValidation[dict[str, Any]]] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = Field(None, ge=1, lt=2**31)
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: _ReasoningOptions = Field(default_factory=_ReasoningOptions)
    thinking_token_budget: int = Field(-1, ge=-1, lt=2**31)
    chat_template_kwargs: TemplateVariables = Field(default_factory=dict)
    max_output_tokens: int | None = Field(None, ge=1, lt=2**31)
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[str] = Field(default_factory=list)
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    metadata: Metadata = Field(default_factory=dict)
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    user: str | None = None


def _without_earlier_reasoning(messages: list[Message]) -> list[Message]:
    asked = next((place for place in reversed(range(len(messages))) if messages[place].role == "user"), 0)
    return [replace(each, reasoning=None) if each.reasoning else each for each in messages[:asked]] + messages[asked:]


@dataclass
class ParsedRequest:
    """A validated request, before its history and its item references have been read from the store."""

    body: ResponsesBody
    input: list[Item]
    toolset: Toolset
    question: int | None = None
    """Its place in `input`, if it has media that is to be refused when it cannot be shown."""
    constraints: Constraints = field(default_factory=Constraints)
    tool_choice: Any = "auto"

    @property
    def wants_reply(self) -> bool:
        return self.body.generate and not self.body.prompt_cache_options.prewarm

    @property
    def wants_compaction(self) -> bool:
        return bool(self.input) and self.input[-1]["type"] == "compaction_trigger"

    def settle(self, items: list[Item]) -> None:
        """Applies the items of the whole context that change the tools or other fields. Call it before `request`."""
        body = self.body
        if updates := [item for item in items if item["type"] in CHANGING_TOOLS]:
            update_tools(self.toolset, updates)
        for update in (item for item in updates if item["type"] == "configuration_update"):
            body.reasoning.effort = update.get("reasoning", {}).get("effort", body.reasoning.effort)
            if "text" in update:
                body.text.format = TextOptions.model_validate(update["text"]).format
        constraints, self.tool_choice = self.toolset.choose(body.tool_choice)
        self.constraints = replace(
            constraints,
            parallel_calls=body.parallel_tool_calls,
            format=body.answer_format(body.text.format.neutral()),
            reasoning_budget=None if body.thinking_token_budget < 0 else body.thinking_token_budget,
        )

    def _messages(self, items: list[Item], as_sent: list[Item], sealer: Sealer) -> list[Message]:
        messages = messages_of(*in_context(items, as_sent, sealer))
        if not messages and self.wants_reply:
            raise InvalidRequest("`input` is required, and must hold a message.", "input")
        if self.question is not None:
            place = next(place for place in reversed(range(len(messages))) if messages[place].role == "user")
            messages[place] = as_question(messages[place], f"input[{self.question}].content")
        if self.body.reasoning.context == "current_turn":
            messages = _without_earlier_reasoning(messages)
        if self.toolset.unavailable:
            messages.append(unavailable_note(self.toolset.unavailable))
        if self.body.instructions:
            return [Message("system", self.body.instructions), *messages]
        return messages or [Message("user", "")]

    def request(self, model: str, new: NewResponse, sealer: Sealer, made: Sequence[Item] = ()) -> Request:
        """Returns the neutral request for the whole context: the history, the input and what was `made` of them."""
        body, earlier = self.body, new.history.items
        conversation = Conversation(
            messages=self._messages([*earlier, *new.input, *made], [*earlier, *new.given, *made], sealer),
            tools=self.toolset.tools,
            reasoning_effort=body.reasoning.effort,
            format=body.text.format.neutral(),
            template_kwargs=body.chat_template_kwargs,
        )
        is_scored = body.top_logprobs or "message.output_text.logprobs" in body.include
        request = body.neutral(
            model,
            [conversation],
            max_tokens=body.max_output_tokens,
            logprobs=body.top_logprobs if is_scored else None,
            constraints=self.constraints,
        )
        return replace(request, truncation=Truncation(None, "turns") if body.truncation == "auto" else None)

    def envelope(self, response_id: str, model: str, sampling: Sampling, is_stored: bool) -> dict[str, Any]:
        """The response object before anything is generated."""
        body, form = self.body, self.body.text.format
        summary = body.reasoning.summary or body.reasoning.generate_summary
        echoed_format = form.model_dump(by_alias=True) if form.type == "json_schema" else {"type": form.type}
        return {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "status": "queued" if body.background else "in_progress",
            "error": None,
            "incomplete_details": None,
            "model": model,
            "output": [],
            "usage": None,
            "store": is_stored,
            "conversation": {"id": body.conversation} if body.conversation else None,
            "tools": self.toolset.echo,
            "tool_choice": self.tool_choice,
            "text": {"format": echoed_format, "verbosity": body.text.verbosity},
            "reasoning": {"effort": body.reasoning.effort, "summary": None if summary == "none" else summary},
            "temperature": sampling.temperature,
            "top_p": sampling.top_p if body.top_p is None else body.top_p,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "service_tier": "default",
            **{name: getattr(body, name) for name in _ECHOED},
        }


_ECHOED = (
    "background",
    "instructions",
    "max_output_tokens",
    "max_tool_calls",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "prompt_cache_key",
    "safety_identifier",
    "top_logprobs",
    "truncation",
    "user",
)


def read_responses(data: dict[str, Any], items: ItemReader, registry: ServerRegistry, has_store: bool) -> ParsedRequest:
    body = validated(ResponsesBody, data)
    refuse_unsupported(data, UNSUPPORTED)
    if body.previous_response_id and body.conversation:
        raise InvalidRequest("`previous_response_id` and `conversation` cannot both be set.", "conversation")
    toolset = Toolset(body.tools, registry)
    given = items.read(body.input)
    if has_store and body.store is not False:  # Here, because a large body is read outside the event loop.
        for item in given:
            if not hasattr(item, "digest"):
                files.hash_ahead(item)
    body.input.clear()  # An unparsed element keeps the whole body in memory.
    body.tools.clear()
    if (place := items.question(given)) is None or not files.parts_with_files(given[place]):
        return ParsedRequest(body, given, toolset)
    refuse_processor_options(data)
    return ParsedRequest(body, given, toolset, place)
