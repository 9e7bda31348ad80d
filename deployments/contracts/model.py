"""What every stage is told about a model."""

from typing import Any, Literal

from msgspec import Struct, field

EngineName = Literal["vllm", "transformers", "replay"]
Task = Literal["generate", "embed", "rank"]
RecognisedBy = Literal["setting", "built_in", "response_template", "chat_template", "fallback"]

DEFAULT_MAX_IMAGES = 200
DEFAULT_MAX_HOLD_S = 240
"""The strictest common clients give up on an unstreamed request after 300 s, which must also cover the reply."""


class Location(Struct, frozen=True):
    """A folder, or a hub repository at one commit."""

    path: str
    commit: str | None = None


class Thinking(Struct, frozen=True, kw_only=True):
    """The variables with which a chat template sets how much its model reasons."""

    effort_variable: str | None = None
    levels: dict[str, str] = field(default_factory=dict)
    """The value of that variable for each `reasoning_effort`."""
    distinct: tuple[str, ...] = ()
    """The efforts that give different prompts."""
    on: dict[str, Any] = field(default_factory=dict)
    off: dict[str, Any] = field(default_factory=dict)
    """What turns reasoning on and off, besides `enable_thinking` and `thinking`."""


class Pooling(Struct, frozen=True, kw_only=True):
    """How a model that does not generate turns a text into a vector, or a pair of texts into a score."""

    task: Literal["embed", "rank"]
    mode: Literal["cls", "mean", "last"] = "cls"
    activation: Literal["none", "normalize", "sigmoid"] = "none"
    dense_layers: tuple[str, ...] = ()
    """The folders of the linear layers that follow the pooling."""
    dimensions: int = 1
    prompts: dict[str, str] = field(default_factory=dict)
    """What may stand before a text, by name."""
    default_prompt: str = ""
    lower_case: bool = False


class ModelSpec(Struct, frozen=True, kw_only=True):
    """A model's settings with every default decided, so that stages started at different times agree."""

    name: str
    aliases: tuple[str, ...] = ()
    """Other names for clients to send. One with `*` is a pattern."""
    source: Location
    tokenizer: Location
    family: str
    description: dict[str, Any] | None = None
    """The family's table, if it is not the built-in one of that name."""
    recognised_by: RecognisedBy | None = None
    format_problem: str | None = None
    """Why the model's calls may be misread, or were not found in its files."""
    thinking: Thinking | None = None
    vision: str | None = None
    """The name of its image processor, or None if it reads only text."""
    pooling: Pooling | None = None
    """None for a model that generates."""
    max_images: int = DEFAULT_MAX_IMAGES
    max_model_len: int
    engine: EngineName
    engine_args: dict[str, Any] = field(default_factory=dict)
    chat_template: str | None = None
    """Jinja text that replaces the model's own template."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    trust_markers: bool = False
    """Whether user turns and tool results may spell the family's markers that are not special tokens."""
    constrain_tools: bool = True
    max_waiting: int = 512
    max_hold_s: float = DEFAULT_MAX_HOLD_S
    """How long a conversation may be held outside a full KV cache. With 0, none is held."""
    stall_timeout_s: float = 300
    resume_timeout_s: float = 600
    adapters: dict[str, Location] = field(default_factory=dict)
    """LoRA adapters, by the names under which they are served."""
    application: str | None = None
    """The Serve application of its Generate deployment, if that is not the shared stages' own."""

    @property
    def task(self) -> Task:
        return self.pooling.task if self.pooling else "generate"

    @property
    def deployment(self) -> str:
        return f"Generate-{self.name}"
