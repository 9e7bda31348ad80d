"""Reading a Messages request."""

from functools import partial
from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import Field

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Constraints, Conversation, Decoding, Format, Output, Request
from serve_app.access.sealing import Sealer
from serve_app.api.common.calls import check_choice, unavailable_note
from serve_app.api.common.content import as_question, may_have_notice, open_question
from serve_app.api.common.field_types import Effort, StopString, TemplateVariables
from serve_app.api.common.unsupported import ENGINE_INTERNALS, Unsupported, refuse_unsupported
from serve_app.api.messages.blocks import ReadTurn, Turn, TurnReader
from serve_app.api.messages.context import ContextManagement, Summarize
from serve_app.api.messages.tools import Declared, declared_tool, shown_tools
from serve_app.api.messages.transcript import Transcript
from serve_app.http.body import MAX_TOOLS, Schema, validated
from serve_app.http.elements import ElementReader, elements_of, parsed
from serve_app.settings.validation import Lenient

UNSUPPORTED: Unsupported = {
    **ENGINE_INTERNALS,
    "container": (),
    "mcp_servers": ([],),
    "resumption": ({"type": "disabled"},),
    "thread": (),
}
_LEAST_FOR_THINKING = 1024
_MODES: dict[str, Literal["auto", "none", "required", "named"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "named",
}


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
    context_management: ContextManagement | None = None

    def _is_brief(self) -> bool:
        return False

    def conversation(self, transcript: Transcript, tools: list[Declared]) -> Conversation:
        messages = transcript.messages
        if messages and messages[-1].role == "assistant" and not (messages[-1].content or messages[-1].tool_calls):
            messages.pop()
        if not messages:
            raise InvalidRequest("`messages` has no content.", "messages")
        shown = shown_tools(tools, [*transcript.referenced, self.tool_choice.name or ""], transcript.tool_changes)
        left_out = [each.name for each in tools if each.tool is None]
        if self.tool_choice.name in left_out or (self.tool_choice.type == "any" and left_out and not shown):
            messages.append(unavailable_note(self.tool_choice.name or left_out[0]))
            self.tool_choice = _ToolChoice(type="none")
        is_prefill = messages[-1].role == "assistant" and not messages[-1].tool_calls
        form = self.output_config.format or self.output_format
        if is_prefill and form:
            raise InvalidRequest("A final assistant turn cannot be continued under an output format.", "messages")
        effort = transcript.effort or self.output_config.effort
        is_off = self.thinking.type == "disabled" if self.thinking else not effort and self._is_brief()
        switch = {"enable_thinking": not is_off} if self.thinking or is_off else {}
        return Conversation(
            messages=messages,
            tools=shown,
            ending="open_turn" if is_prefill else "new_turn",
            reasoning_effort="none" if is_off else effort,
            format=Format("json_schema", form.schema_, "output_config.format") if form else None,
            template_kwargs=switch | self.chat_template_kwargs,
        )


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=0)
    compaction: Summarize | None = None
    stream: bool = False
    stop_sequences: Annotated[list[StopString], Field(max_length=256)] = Field(default_factory=list)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=0, lt=2**31)
    seed: int | None = Field(None, ge=0, lt=2**63)
    priority: int = Field(0, ge=-(2**31), lt=2**31)
    min_tokens: int = Field(0, ge=0, lt=2**31)
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)

    def _is_brief(self) -> bool:
        """Whether nothing asks for reasoning, and the limit would leave no room for an answer after it."""
        asks = self.chat_template_kwargs.keys() & {"enable_thinking", "thinking"}
        return 0 < self.max_tokens < _LEAST_FOR_THINKING and not asks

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
            max_tokens=self.max_tokens or 1,
            seed=self.seed,
            sampling=sampling,
            decoding=Decoding(
                priority=self.priority, min_tokens=min(self.min_tokens, self.max_tokens), cache_salt=self.cache_salt
            ),
            output=Output(stop=self.stop_sequences),
            constraints=check_choice(constraints, [tool.name for tool in conversation.tools]),
        )


class MessagesReader:
    def __init__(self, sealer: Sealer, replace_media: bool) -> None:
        self._new_reader = partial(TurnReader, sealer)
        self._replaces_media = replace_media
        self._turns = ElementReader("messages", lambda given, index: self._new_reader().turn(given, index))
        self._tools = ElementReader(
            "tools", lambda given, index: declared_tool(given, ("tools", index)), cache_name="tools", by_position=True
        )

    def read(self, data: dict[str, Any]) -> tuple[MessagesBody, Conversation]:
        body = validated(MessagesBody, data)
        refuse_unsupported(data, UNSUPPORTED)
        if body.compaction and body.context_management:
            raise InvalidRequest("`compaction` and `context_management` cannot both be set.", "compaction")
        return body, self._conversation(body, is_strict=True)

    def read_count(self, data: dict[str, Any]) -> tuple[CountBody, Conversation]:
        """Clients also count parts of a conversation, so here a call may lack its result."""
        body = validated(CountBody, data)
        return body, self._conversation(body, is_strict=False)

    def _mark_question(self, turns: list[ReadTurn], given: list[Any]) -> None:
        roles = ((place, "tool" if turns[place].results else turns[place].role) for place in range(len(turns))[::-1])
        if self._replaces_media or (place := open_question(roles)) is None:
            return
        if (message := turns[place].message) is None:
            return
        if may_have_notice(message.parts or [message.content]):
            self._new_reader(refuses_other_media=True).turn(parsed(given[place], "messages", place), place)
        turns[place] = replace(turns[place], message=as_question(message, f"messages[{place}].content"))

    def _conversation(self, body: CountBody, is_strict: bool) -> Conversation:
        transcript = Transcript(self._new_reader().system(body.system, ("system",)).message, is_strict)
        self._mark_question(turns := self._turns.read(body.messages), body.messages)
        transcript.add_all(turns)
        tools = self._tools.read(body.tools)
        body.messages, body.tools = [], []  # They would keep the whole request in memory for as long as its reply runs.
        return body.conversation(transcript, tools)
