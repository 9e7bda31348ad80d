"""Reading a Responses request."""

import time
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import BeforeValidator, Field, SkipValidation

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Constraints, Conversation, Format, Message, Request, Sampling, Truncation
from serve_app.api.common.field_types import Effort, TemplateVariables
from serve_app.api.common.openai.fields import COMMON_UNSUPPORTED, MAX_LOGPROBS, SamplingFields
from serve_app.api.common.openai.formats import ANY_OBJECT
from serve_app.api.common.unsupported import Unsupported, refuse_unsupported
from serve_app.api.responses.history import messages_of
from serve_app.api.responses.items import ItemReader
from serve_app.api.responses.tools import Toolset
from serve_app.http.body import MAX_TOOLS, Schema, validated
from serve_app.settings.validation import Lenient
from serve_app.store.records import Item, NewResponse
from serve_app.store.shared import content_hash
from serve_app.tools.registry import ServerRegistry

UNSUPPORTED: Unsupported = {
    **COMMON_UNSUPPORTED,
    "context_management": ([],),
    "enable_response_messages": (False,),
    "moderation": (),
    "n": (1,),
    "previous_input_messages": ([],),
    "prompt": (),
}

Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
]


def _as_items(given: Any) -> Any:
    if not isinstance(given, str | list):
        raise ValueError("it must be a string or a list of items")
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class _TextFormat(Lenient):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"
    description: str | None = None
    schema_: Schema | None = Field(default=None, alias="schema")
    strict: bool = False

    def neutral(self) -> Format | None:
        if self.type != "json_schema":
            return None if self.type == "text" else Format("json_schema", ANY_OBJECT, "text.format")
        if self.schema_ is None:
            raise InvalidRequest("`text.format.schema` is required.", "text.format.schema")
        return Format("json_schema", self.schema_, "text.format", self.name)


class _TextOptions(Lenient):
    format: _TextFormat = Field(default_factory=_TextFormat)
    verbosity: Literal["low", "medium", "high"] = "medium"


class _ReasoningOptions(Lenient):
    effort: Effort | None = None


class ResponsesBody(SamplingFields):
    input: Annotated[list[Any], BeforeValidator(_as_items, json_schema_input_type=str | list[Any])] = Field(
        default_factory=list
    )
    instructions: str | None = None
    previous_response_id: str | None = None
    conversation: Annotated[str, BeforeValidator(lambda v: v.get("id") if isinstance(v, dict) else v)] | None = None
    store: bool | None = None
    background: bool = False

    tools: list[SkipValidation[dict[str, Any]]] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = Field(None, ge=1, lt=2**31)
    text: _TextOptions = Field(default_factory=_TextOptions)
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


@dataclass(frozen=True)
class ParsedRequest:
    """A validated request, before its history and its item references have been read from the store."""

    body: ResponsesBody
    input: list[Item]
    toolset: Toolset
    constraints: Constraints
    tool_choice: Any

    def request(self, model: str, new: NewResponse) -> Request:
        """Returns the neutral request for the whole context: the history followed by the input."""
        body = self.body
        if not (messages := messages_of(new.history.items + new.input, new.history.items + new.given)):
            raise InvalidRequest("`input` is required, and must hold a message.", "input")
        conversation = Conversation(
            messages=[Message("system", body.instructions), *messages] if body.instructions else messages,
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
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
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
    constraints, tool_choice = toolset.choose(body.tool_choice)
    constraints = replace(
        constraints,
        parallel_calls=body.parallel_tool_calls,
        format=body.answer_format(body.text.format.neutral()),
        reasoning_budget=None if body.thinking_token_budget < 0 else body.thinking_token_budget,
    )
    given = items.read(body.input)
    if has_store and body.store is not False:  # Here, because a large body is read outside the event loop.
        for item in given:
            if not hasattr(item, "digest"):
                content_hash(item)
    body.input.clear()  # An unparsed element keeps the whole body in memory.
    body.tools.clear()
    return ParsedRequest(body, given, toolset, constraints, tool_choice)
