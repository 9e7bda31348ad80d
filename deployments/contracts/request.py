"""The neutral request: every API is read into it, and Preprocess turns it into a `Prompt`."""

from typing import Any, Literal

from msgspec import field
from msgspec.structs import replace

from deployments.contracts.base import Strict
from deployments.contracts.media import Media, Part, text_of

Role = Literal["system", "user", "assistant", "tool"]

RAW_GRAMMAR = "x-grammar"
"""A keyword in the parameters of a tool that takes raw text as `input`: the `syntax` and `definition` of that text.

It is no field of `Tool`, because an older replica would refuse that, and not merely leave the grammar unenforced.
"""


class ToolCall(Strict):
    id: str
    name: str
    arguments: str
    """As the client sent them: a JSON object, or broken text if the call was cut off."""


class Message(Strict):
    role: Role
    content: str
    name: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str | None = None
    parts: list[Part] | None = None
    """The content of a user's message or a result, if it has media. `content` then has a notice in place of each."""

    def with_parts(self, parts: list[Part]) -> "Message":
        has_media = any(isinstance(part, Media) for part in parts)
        return replace(self, content=text_of(parts), parts=parts if has_media else None)


def media_of(messages: list[Message]) -> list[Media]:
    return [part for message in messages if message.parts for part in message.parts if isinstance(part, Media)]


class Tool(Strict):
    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool = False
    param: str | None = None
    """The request field that declared it, if that is not its own place in `tools`."""
    native: str | None = None
    """The name under which gpt-oss was trained on it, such as `browser.open`. `python` takes one string, `code`."""


class Format(Strict):
    """The form that the answer must have."""

    kind: Literal["json_schema", "regex", "choice", "grammar", "structural_tag"]
    value: Any
    param: str
    """The request field that asked for it."""
    name: str | None = None


class Constraints(Strict, kw_only=True):
    """What the reply must look like."""

    tool_choice: Literal["auto", "none", "required", "named"] = "auto"
    allowed_tools: list[str] | None = None
    """The declared tools that may be called, if not all. A named choice has exactly one."""
    parallel_calls: bool = True
    format: Format | None = None
    reasoning_budget: int | None = None

    @property
    def must_call(self) -> bool:
        return self.tool_choice in ("required", "named")

    def callable(self, tools: list[Tool]) -> list[Tool]:
        if self.tool_choice == "none":
            return []
        return [tool for tool in tools if self.allowed_tools is None or tool.name in self.allowed_tools]


class Conversation(Strict, kw_only=True):
    """Input that goes through the chat template."""

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    ending: Literal["new_turn", "open_turn", "closed"] = "new_turn"
    """How the prompt ends: with the assistant's header, inside the last message, or after it."""
    reasoning_effort: str | None = None
    format: Format | None = None
    """The format to state in the prompt, for families that do so. The one in `Constraints` is what is enforced."""
    template_kwargs: dict[str, Any] = field(default_factory=dict)


class Sampling(Strict, kw_only=True):
    """How tokens are drawn."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0


class Decoding(Strict, kw_only=True):
    """The engine's settings other than `Sampling`. Unlike those, they take no defaults from the model's files."""

    min_tokens: int = 0
    stop_token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    logit_bias: dict[int, float] = field(default_factory=dict)
    allowed_token_ids: list[int] | None = None
    logprobs: int | None = None
    """How many alternatives to report beside each token. None reports no log-probabilities."""
    priority: int = 0
    cache_salt: str | None = None
    prompt_logprobs: int | None = None
    """Like `logprobs`, for the prompt's tokens."""
    bad_words: list[str] | None = None
    bad_token_ids: list[list[int]] | None = None
    """The sequences that may not be completed. Preprocess puts them in the place of `bad_words`."""


class Output(Strict, kw_only=True):
    """How Postprocess turns tokens into text."""

    stop: list[str] = field(default_factory=list)
    include_stop: bool = False
    skip_special_tokens: bool = True
    echo: bool = False
    """Begin with the prompt, and score it too if log-probabilities are wanted."""


class Truncation(Strict):
    tokens: int | None
    """How many prompt tokens to keep. None keeps as many as leave room for the reply."""
    side: Literal["left", "right", "turns"] = "left"
    """Which end is cut off. "turns" drops a conversation's oldest messages, and then `tokens` is not used."""


Input = Conversation | str | list[int]


class Request(Strict, kw_only=True):
    model: str
    inputs: list[Input]
    """Each is answered `n` times. Input `i` gets the choices from `i * n` on."""
    n: int = 1
    max_tokens: int | None = None
    seed: int | None = None
    sampling: dict[str, Any] = field(default_factory=dict)
    """The fields of `Sampling` that the client set."""
    decoding: Decoding = field(default_factory=Decoding)
    output: Output = field(default_factory=Output)
    constraints: Constraints = field(default_factory=Constraints)
    add_special_tokens: bool = False
    truncation: Truncation | None = None
    cache_key: str | None = None
    """The client's name for the conversation. It decides only which replicas serve it."""
    queries: list[str] | None = None
    """For a model that ranks: the query for each input, or one for all."""
    input_limit: int | None = None
    """For a model that ranks: how many of each input's tokens are read."""
    query_limit: int | None = None
