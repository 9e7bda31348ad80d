"""What Ingress asks of Preprocess."""

from typing import Any, Literal

from msgspec import Struct

from deployments.contracts.model import ModelSpec

Method = Literal["prepare", "tokenize", "detokenize", "pieces"]

SMALL_BYTES = 16_000
"""Of a pickled ask. Up to this it is a few milliseconds of work, which can share a call and needs no thread."""


class Ask(Struct):
    """A call of a method of the model's `Preprocessor`."""

    model: str
    external: ModelSpec | None
    trace: dict[str, str]
    method: Method
    arguments: tuple[Any, ...]


class AskAlone(Struct):
    """The answer to an ask that would hold up the others in its call."""
