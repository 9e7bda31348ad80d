"""Reading a Messages request."""

import json
from collections.abc import Iterable
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Constraints, Conversation, Decoding, Format, Output, Request, Tool
from serve_app.access.sealing import Sealer
from serve_app.api.common.calls import check_choice, schema_or_empty
from serve_app.api.common.field_types import Effort, StopString, TemplateVariables
from serve_app.api.common.unsupported import Unsupported, refuse_unsupported
from serve_app.api.messages.blocks import Turn, TurnReader
from serve_app.api.messages.transcript import Transcript
from serve_app.http.body import MAX_TOOLS, JsonObject, Schema, validated
from serve_app.http.elements import ElementReader, elements_of
from serve_app.settings.validation import Lenient

UNSUPPORTED: Unsupported = {"compaction": (), "container": (), "mcp_servers": ([],), "thread": ()}
_LEAST_FOR_THINKING = 1024
_MODES: dict[str, Literal["auto", "none", "required", "named"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "named",
}


class _Tool(Lenient):
    name: str = Field(min_length=1)
    description: str = ""
    input_schema: Schema | None = None
    input_examples: list[JsonObject] = Field(default_factory=list)
    strict: bool = False
    defer_loading: bool = False

    def neutral(self, index: int) -> Tool:
        examples = "".join(f"\nExample input: {json.dumps(e, ensure_ascii=False)}" for e in self.input_examples)
        schema = schema_or_empty(self.input_schema)
        return Tool(self.name, self.description + examples, schema, self.strict, f"tools[{index}]")


class _Declared(NamedTuple):
    kind: str
    tool: Tool | None
    """None for one of Anthropic's built-in types, which come without a schema."""
    is_deferred: bool = False


def _declared(entry: Any, index: int) -> _Declared:
    if not isinstance(entry, dict):
        raise InvalidRequest(f"`tools[{index}]` should be an object.", f"tools[{index}]")
    if (kind := str(entry.get("type") or "custom")) != "custom" and not entry.get("input_schema"):
        return _Declared(kind, None)
    tool = validated(_Tool, entry, under=("tools", index))
    return _Declared(kind, tool.neutral(index), tool.defer_loading)


def _shown_tools(declared: list[_Declared], referenced: Iterable[str]) -> list[Tool]:
    # Baton does not run Anthropic's hosted tool search. If a request relies on it, nothing would ever load a deferred
    # tool, so all tools are declared at once.
    defers = not any(entry.kind.startswith("tool_search") for entry in declared)
    shown = [tool for _, tool, is_deferred in declared if tool and not (is_deferred and defers)]
    hidden = {tool.name: tool for _, tool, is_deferred in declared if tool and is_deferred and defers}
    return shown + [hidden.pop(name) for name in referenced if name in hidden]


class _ToolChoice(Lenient):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Lenient):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0, lt=2**31)
    display: str = "summarized"


class _OutputFormat(Lenient):
    type: Literal["json_schema"]
    schema_: Schema = Field(alias="schema")


class _OutputConfig(Lenient):
    effort: Effort | None = None
    format: _OutputFormat | None = None


class CountBody(Lenient):
    """The fields that decide the prompt."""

    model: str | None = None
    messages: Annotated[list[Any], elements_of(Turn)] = Field(min_length=1)
    system: Any = ""
    tools: Annotated[list[Any], elements_of(dict[str, Any])] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _OutputFormat | None = None
    chat_template_kwargs: TemplateVariables = Field(default_factory=dict)

    def _is_brief(self) -> bool:
        return False

    def conversation(self, transcript: Transcript, tools: list[_Declared]) -> Conversation:
        messages = transcript.messages
        if messages and messages[-1].role == "assistant" and not (messages[-1].content or messages[-1].tool_calls):
            messages.pop()
        if not messages:
            raise InvalidRequest("`messages` has no content.", "messages")
        is_prefill = messages[-1].role == "assistant" and not messages[-1].tool_calls
        form = self.output_config.format or self.output_format
        if is_prefill and form:
            raise InvalidRequest("A final assistant turn cannot be continued under an output format.", "messages")
        is_off = self.thinking.type == "disabled" if self.thinking else self._is_brief()
        switch = {"enable_thinking": not is_off} if self.thinking or self._is_brief() else {}
        return Conversation(
            messages=messages,
            tools=_shown_tools(tools, [*transcript.referenced, self.tool_choice.name or ""]),
            ending="open_turn" if is_prefill else "new_turn",
            reasoning_effort="none" if is_off else self.output_config.effort,
            format=Format("json_schema", form.schema_, "output_config.format") if form else None,
            template_kwargs=switch | self.chat_template_kwargs,
        )


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=1)
    stream: bool = False
    stop_sequences: Annotated[list[StopString], Field(max_length=256)] = Field(default_factory=list)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=0, lt=2**31)
    seed: int | None = Field(None, ge=0, lt=2**63)
    priority: int = Field(0, ge=-(2**31), lt=2**31)

    def _is_brief(self) -> bool:
        """Whether nothing asks for reasoning, and the limit would leave no room for an answer after it."""
        asks = self.output_config.effort or self.chat_template_kwargs.keys() & {"enable_thinking", "thinking"}
        return self.max_tokens < _LEAST_FOR_THINKING and not asks

    def request(self, model: str, conversation: Conversation) -> Request:
        choice, budget = self.tool_choice, self.thinking.budget_tokens if self.thinking else None
        if choice.type == "tool" and not choice.name:
            raise InvalidRequest("`tool_choice.name` is required.", "tool_choice.name")
        constraints = Constraints(
            tool_choice=_MODES[choice.type],
            allowed_tools=[choice.name] if choice.type == "tool" and choice.name else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            format=conversation.format,
            reasoning_budget=budget if budget is not None and budget < self.max_tokens else None,
        )
        sampling = self.model_dump(include={"temperature", "top_p", "top_k"}, exclude_none=True)
        return Request(
            model=model,
            inputs=[conversation],
            max_tokens=self.max_tokens,
            seed=self.seed,
            sampling=sampling,
            decoding=Decoding(priority=self.priority),
            output=Output(stop=self.stop_sequences),
            constraints=check_choice(constraints, [tool.name for tool in conversation.tools]),
        )


class MessagesReader:
    def __init__(self, sealer: Sealer, replace_media: bool) -> None:
        self._new_reader = partial(TurnReader, sealer, replace_media)
        self._turns = ElementReader("messages", lambda given, index: self._new_reader().turn(given, index))
        self._tools = ElementReader("tools", _declared, cache_name="tools", by_position=True)

    def read(self, data: dict[str, Any]) -> tuple[MessagesBody, Conversation]:
        body = validated(MessagesBody, data)
        refuse_unsupported(data, UNSUPPORTED)
        return body, self._conversation(body, is_strict=True)

    def read_count(self, data: dict[str, Any]) -> tuple[CountBody, Conversation]:
        """Clients also count parts of a conversation, so here a call may lack its result."""
        body = validated(CountBody, data)
        return body, self._conversation(body, is_strict=False)

    def _conversation(self, body: CountBody, is_strict: bool) -> Conversation:
        transcript = Transcript(is_strict)
        transcript.add(self._new_reader().system(body.system, ("system",)), 0)
        for index, turn in enumerate(self._turns.read(body.messages)):
            transcript.add(turn, index)
        transcript.check_answered()
        tools = self._tools.read(body.tools)
        body.messages, body.tools = [], []  # They would keep the whole request in memory for as long as its reply runs.
        return body.conversation(transcript, tools)
