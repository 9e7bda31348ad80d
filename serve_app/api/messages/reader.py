"""Reading a Messages request."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Constraints, Conversation, Decoding, Format, Output, Request, Tool
from serve_app.access.sealing import Sealer
from serve_app.api.common.calls import check_choice, schema_or_empty
from serve_app.api.common.field_types import Effort, StopString, TemplateVariables
from serve_app.api.common.unsupported import Unsupported, refuse_unsupported
from serve_app.api.messages.blocks import Transcript, Turn
from serve_app.http.body import MAX_TOOLS, JsonObject, Schema, validated
from serve_app.settings.validation import Lenient

UNSUPPORTED: Unsupported = {"compaction": (), "container": (), "mcp_servers": ([],), "thread": ()}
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
    messages: list[Turn] = Field(min_length=1)
    system: Any = ""
    tools: list[dict[str, Any]] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _OutputFormat | None = None
    chat_template_kwargs: TemplateVariables = Field(default_factory=dict)

    def conversation(self, transcript: Transcript) -> Conversation:
        transcript.add_system(self.system, ("system",))
        for index, turn in enumerate(self.messages):
            transcript.add(turn, index)
        transcript.check_answered()
        messages = transcript.messages
        if messages and messages[-1].role == "assistant" and not (messages[-1].content or messages[-1].tool_calls):
            messages.pop()
        if not messages:
            raise InvalidRequest("`messages` has no content.", "messages")
        is_prefill = messages[-1].role == "assistant" and not messages[-1].tool_calls
        form = self.output_config.format or self.output_format
        if is_prefill and form:
            raise InvalidRequest("A final assistant turn cannot be continued under an output format.", "messages")
        is_off = self.thinking is not None and self.thinking.type == "disabled"
        switch = {"enable_thinking": not is_off} if self.thinking else {}
        return Conversation(
            messages=messages,
            tools=self._tools([*transcript.referenced, self.tool_choice.name or ""]),
            ending="open_turn" if is_prefill else "new_turn",
            reasoning_effort="none" if is_off else self.output_config.effort,
            format=Format("json_schema", form.schema_, "output_config.format") if form else None,
            template_kwargs=switch | self.chat_template_kwargs,
        )

    def _tools(self, referenced: Iterable[str]) -> list[Tool]:
        """Returns the tools for the prompt. Anthropic's built-in tool types come without a schema, and are left out."""
        types = [str(entry.get("type") or "custom") for entry in self.tools]
        # Baton does not run Anthropic's hosted tool search. If a request relies on it, nothing would ever load a
        # deferred tool, so all tools are declared at once.
        defers = not any(kind.startswith("tool_search") for kind in types)
        shown, hidden = [], {}
        for index, entry in enumerate(self.tools):
            if types[index] == "custom" or entry.get("input_schema"):
                tool = validated(_Tool, entry, under=("tools", index))
                if tool.defer_loading and defers:
                    hidden[tool.name] = tool.neutral(index)
                else:
                    shown.append(tool.neutral(index))
        return shown + [hidden.pop(name) for name in referenced if name in hidden]


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=1)
    stream: bool = False
    stop_sequences: Annotated[list[StopString], Field(max_length=256)] = Field(default_factory=list)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=0, lt=2**31)
    seed: int | None = Field(None, ge=0, lt=2**63)
    priority: int = Field(0, ge=-(2**31), lt=2**31)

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


def read_messages(data: dict[str, Any], sealer: Sealer, replace_media: bool) -> tuple[MessagesBody, Conversation]:
    body = validated(MessagesBody, data)
    refuse_unsupported(data, UNSUPPORTED)
    return body, body.conversation(Transcript(sealer, replace_media, is_strict=True))


def read_count(data: dict[str, Any], sealer: Sealer, replace_media: bool) -> tuple[CountBody, Conversation]:
    """Reads a `count_tokens` request. Clients also count parts of a conversation, so a call may lack its result."""
    body = validated(CountBody, data)
    return body, body.conversation(Transcript(sealer, replace_media, is_strict=False))
