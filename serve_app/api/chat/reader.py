"""Reading a Chat Completions request."""

from typing import Any, Literal

from pydantic import Field

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Constraints, Conversation, Request, Tool, media_of
from serve_app.api.chat.messages import Messages
from serve_app.api.chat.tool_choice import ToolChoice
from serve_app.api.chat.tools import Function, Tools
from serve_app.api.common.calls import check_choice
from serve_app.api.common.field_types import Effort, TemplateVariables
from serve_app.api.common.media import refuse_processor_options
from serve_app.api.common.openai.fields import COMMON_UNSUPPORTED, MAX_LOGPROBS, GenerationFields
from serve_app.api.common.openai.formats import ResponseFormat
from serve_app.api.common.unsupported import Unsupported, refuse_unsupported
from serve_app.http.body import MAX_TOOLS, validated
from serve_app.settings.application import Settings
from serve_app.settings.validation import Lenient

UNSUPPORTED: Unsupported = {
    **COMMON_UNSUPPORTED,
    "audio": (),
    "chat_template": (),
    "modalities": ([], ["text"]),
    "moderation": (),
    "return_prompt_text": (False,),
    "web_search_options": (),
}


class _Thinking(Lenient):
    """The switch of Moonshot's, Z.ai's and DeepSeek's own APIs."""

    type: Literal["enabled", "adaptive", "disabled"]


class ConversationFields(Lenient):
    """The fields that decide the prompt."""

    messages: Messages
    tools: Tools | None = None
    functions: list[Function] | None = Field(None, max_length=MAX_TOOLS)
    reasoning_effort: Effort | None = None
    thinking: _Thinking | bool | None = None
    enable_thinking: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: TemplateVariables | None = None
    documents: list[dict[str, str]] | None = None
    response_format: ResponseFormat | None = None

    def offered(self) -> list[Tool]:
        if self.tools and self.functions:
            raise InvalidRequest("`tools` and `functions` cannot both be set.", "functions")
        older = [function.neutral(f"functions[{index}]") for index, function in enumerate(self.functions or ())]
        return older or [declared.tool for declared in self.tools or ()]

    def conversation(self) -> Conversation:
        if self.continue_final_message and self.add_generation_prompt:
            raise InvalidRequest(
                "`continue_final_message` and `add_generation_prompt` cannot both be true.", "continue_final_message"
            )
        variables = self.chat_template_kwargs or {}
        switch = self.thinking.type != "disabled" if isinstance(self.thinking, _Thinking) else self.thinking
        switch = self.enable_thinking if switch is None else switch
        if switch is not None and not variables.keys() & {"enable_thinking", "thinking"}:
            variables = {"enable_thinking": switch} | variables
        new_turn = self.add_generation_prompt is not False
        return Conversation(
            messages=self.messages,
            tools=self.offered(),
            ending="open_turn" if self.continue_final_message else "new_turn" if new_turn else "closed",
            reasoning_effort=self.reasoning_effort,
            format=self.response_format.neutral() if self.response_format else None,
            template_kwargs=variables | {"documents": self.documents} if self.documents else variables,
        )


class _NamedFunction(Lenient):
    name: str


class ChatBody(ConversationFields, GenerationFields):
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    function_call: Literal["auto", "none"] | _NamedFunction | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    store: Any = None
    metadata: Any = None
    """It is read only if `store` is true."""
    thinking_token_budget: int = Field(-1, ge=-1, lt=2**31)

    def constraints(self) -> Constraints:
        choice = self.tool_choice
        if (older := self.function_call) and "tool_choice" not in self.model_fields_set:
            named = {"function": {"name": older.name}} if isinstance(older, _NamedFunction) else older
            choice = ToolChoice.model_validate(named)
        constraints = Constraints(
            tool_choice=choice.mode,
            allowed_tools=choice.names,
            parallel_calls=self.parallel_tool_calls and not self.functions,
            format=self.format(),
            reasoning_budget=None if self.thinking_token_budget < 0 else self.thinking_token_budget,
        )
        return check_choice(constraints, [tool.name for tool in self.offered()])

    def request(self, model: str) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        request = self.neutral(
            model,
            [self.conversation()],
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            constraints=self.constraints(),
        )
        return self.with_choices(request, self.add_special_tokens)


def read_chat(data: dict[str, Any], settings: Settings | None = None) -> ChatBody:
    if data.get("messages") is None and (prompt := data.get("prompt")) is not None:
        if not isinstance(prompt, str):
            raise InvalidRequest("`prompt` must be a string on this route. Or send `messages`.", "prompt")
        data = data | {"messages": [{"role": "user", "content": prompt}]}
    body = validated(ChatBody, data, settings)
    refuse_unsupported(data, UNSUPPORTED)
    if any(media.param for media in media_of(body.messages[-2:])):
        refuse_processor_options(data)
    return body
