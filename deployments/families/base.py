"""The description of a model family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from deployments.families.calls import Calls, Pieces

PropertyOrder = Literal["declared", "alphabetical", "required_first"]


@dataclass(frozen=True)
class Reasoning:
    """The markers around a model's reasoning, such as `<think>` and `</think>`."""

    opener: str
    closer: str
    label: str = ""
    """A word that follows the opener."""


THINK = Reasoning("<think>", "</think>")


@dataclass(frozen=True)
class Answer:
    """The text around a model's answer, such as `<response>` and `</response>`."""

    opener: str = ""
    closer: str = ""
    opener_before_calls: str = ""
    """What opens a text that calls will follow, if that is not `opener`."""

    @property
    def openers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opener, self.opener_before_calls)))


@dataclass(frozen=True, kw_only=True)
class PromptLibrary:
    """A library that holds a vocabulary and renders prompts in it, in place of the model's own files.

    Its classes are named as `module:class`, so that only a stage that serves such a model imports them.
    """

    name: str
    tokenizer: str
    """A `Tokenizer` that takes no arguments."""
    renderer: str
    """A `Renderer` that takes the loaded model. An operator's `chat_template` setting replaces it."""
    end_ids: frozenset[int]
    """Its end tokens. A model whose configs name only others has the library's syntax in a vocabulary of its own."""
    reasoning_efforts: tuple[str, ...] = ()
    """The levels of reasoning that its prompts tell apart."""


_LIBRARIES = {
    "channels": PromptLibrary(
        name="Harmony",
        tokenizer="deployments.model.harmony_tokenizer:HarmonyTokenizer",
        renderer="deployments.preprocess.harmony:HarmonyRenderer",
        end_ids=frozenset({199_999, 200_002, 200_012}),
        reasoning_efforts=("low", "medium", "high"),
    )
}


@dataclass(frozen=True, kw_only=True)
class Family:
    """What models that share a prompt and output format have in common. Tokens are named by spelling."""

    name: str
    clues: tuple[str, ...] = ()
    """Strings that all occur in the family's chat templates. Of several matches, the one with most clues wins."""
    model_types: tuple[str, ...] = ()
    """Values of `model_type` in `config.json`. They decide only if no family's clues match."""

    end_tokens: tuple[str, ...] = ()
    """Tokens that end a reply, the usual one first. Those missing from a vocabulary are skipped."""
    turn_tokens: tuple[str, ...] = ()
    """BOS, role markers and the like, which mean nothing in a reply."""
    call_tokens: tuple[str, ...] = ()
    """The markers of `calls` that the family's vocabularies hold as single tokens."""
    inner_tokens: tuple[str, ...] = ()
    """Single tokens that form only a part of a marker. The parser receives them as text."""

    layout: Literal["inline", "messages", "channels"] = "inline"
    """Whether reasoning, the answer and calls stand in one text, in a message each, or on Harmony's channels."""
    joint: Pieces = ()
    """What stands between two messages of a reply. The first piece ends a message."""
    reasoning: Reasoning | None = None
    answer: Answer = Answer()
    tail: str = ""
    """What a reply has just before its end token, whether it is an answer or calls."""
    calls: Calls
    call_variants: Mapping[str, Calls] = field(default_factory=dict)
    """The syntax that a model writes if its template contains the key. The parser for `calls` must read it too."""

    tool_variables: Callable[[list[dict[str, Any]], str], dict[str, Any]] | None = None
    """A function from the tools and the template's source to the template variables that declare the tools."""
    property_orders: Mapping[str, PropertyOrder] = field(default_factory=dict)
    """The order in which a template that contains the key shows a tool's properties, if not the declared one."""

    @property
    def library(self) -> PromptLibrary | None:
        """The library that can write the family's `layout`. `Model.library` says whether it fits a model."""
        return _LIBRARIES.get(self.layout)

    @property
    def reasoning_efforts(self) -> tuple[str, ...]:
        """The values of `reasoning_effort` that a client may offer as distinct levels."""
        return self.library.reasoning_efforts if self.library else ()

    @property
    def markers(self) -> tuple[str, ...]:
        """Every control token, whether or not the vocabulary calls it special."""
        reasoning = (self.reasoning.opener, self.reasoning.closer) if self.reasoning else ()
        return (*self.end_tokens, *self.turn_tokens, *self.call_tokens, *reasoning, *self.closers)

    @property
    def closers(self) -> tuple[str, ...]:
        """The markers that close an answer or a reply."""
        return tuple(filter(None, (self.answer.closer, self.tail)))
