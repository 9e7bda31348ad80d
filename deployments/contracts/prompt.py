"""What Preprocess makes of a request, and what Postprocess and Generate are called with."""

from copy import copy
from itertools import pairwise
from typing import Literal

from msgspec import field
from msgspec.structs import replace

from deployments.contracts.base import Strict, Tolerant
from deployments.contracts.media import PromptImage, Sources
from deployments.contracts.model import Location
from deployments.contracts.request import Constraints, Decoding, Output, Sampling, Tool
from deployments.contracts.token_ids import ID_BYTES, unpack_ids

Start = Literal["raw", "content", "either", "reasoning"]
"""The parser's first state: no parsing at all, in the answer, where the model may open reasoning, or in reasoning."""


class Sequence(Strict, kw_only=True):
    """One choice. To resume it, send it again with `generated_ids` filled in."""

    choice: int
    packed_prompt: bytes
    """The prompt's token ids, from `pack_ids`. The choices of one input share this object."""
    max_tokens: int
    """The limit for the whole reply, `generated_ids` included."""
    seed: int | None = None
    generated_ids: list[int] = field(default_factory=list)
    second_text: tuple[int, int] | None = None
    """In a pair that is ranked: the range of the tokens that have the second token type."""

    @property
    def prompt_length(self) -> int:
        return len(self.packed_prompt) // ID_BYTES

    @property
    def prompt_ids(self) -> list[int]:
        """Unpacks the whole prompt on every use. A stage that only counts the tokens uses `prompt_length`."""
        return unpack_ids(self.packed_prompt)


class Affinity(Tolerant):
    """Hints that lead a prompt to the Generate replica that has its prefix cached, and place it in the queue there."""

    packed_hashes: bytes = b""
    """The block hashes of the first sequence, from `routing.block_hashes`, as 64-bit integers."""
    hint: int | None = None
    """The hash of the client's name for the conversation."""
    is_retry: bool = False
    owner: str | None = None
    """The name of the API key. Places in a full KV cache are shared fairly among keys."""
    waited_s: float | None = None
    """How long a replica that was lost had held the prompt already."""
    weight: float | None = None
    """The key's claim on an engine, relative to the others'. None unless the server has several keys."""
    max_sequences: int | None = None
    """The most sequences that the key may have in an engine at once."""
    is_spare: bool = False
    """Whether it runs only on capacity that other requests leave, as the lines of a batch do."""

    @property
    def tenant(self) -> str | None:
        """The key, if others must be protected from it."""
        return self.owner if self.weight else None

    @property
    def block_hashes(self) -> "memoryview[int]":
        return memoryview(self.packed_hashes).cast("q")


class LoadedAdapter(Strict):
    """A LoRA adapter that was added at run time. A Generate replica loads it with the first prompt that names it."""

    id: str
    """New with each load, so that other weights under the same name share no cached prefix."""
    base: str
    location: Location


class Prompt(Strict, kw_only=True):
    model: str
    sequences: list[Sequence]
    sampling: Sampling = field(default_factory=Sampling)
    decoding: Decoding = field(default_factory=Decoding)
    output: Output = field(default_factory=Output)
    constraints: Constraints = field(default_factory=Constraints)
    tools: list[Tool] = field(default_factory=list)
    """All the tools that the prompt declares, without their descriptions."""
    start: Start = "raw"
    past_calls: int = 0
    """The index of the reply's first call, for families that count calls over the whole conversation."""
    is_admitted: bool = False
    """Whether the request was admitted before, as a resumed one was. The limit on the engine's queue is then waived."""
    trace: dict[str, str] = field(default_factory=dict)
    """Generate's span as W3C headers, for the engine. Between stages the trace is in the envelope instead."""
    affinity: Affinity = field(default_factory=Affinity)
    images: list[PromptImage] = field(default_factory=list)
    """In their order. A prompt with images has one input, so they are the same for all its sequences."""
    pixels: dict[str, bytes] = field(default_factory=dict)
    """The compressed pixels of the images that Generate is not expected to have, by their keys."""
    sources: Sources | None = None
    """It never leaves Ingress."""
    adapter: LoadedAdapter | None = None

    def __post_init__(self) -> None:
        """Undo `without_repeats` when a prompt is decoded."""
        for previous, sequence in pairwise(self.sequences):
            sequence.packed_prompt = sequence.packed_prompt or previous.packed_prompt

    @property
    def shows_itself(self) -> bool:
        """Whether the reply begins with an `Echo`."""
        return self.output.echo or self.decoding.prompt_logprobs is not None

    @property
    def prompt_alternatives(self) -> int | None:
        """How many alternatives each of the prompt's tokens is scored with. None if they are not scored."""
        wanted = (self.decoding.prompt_logprobs, self.decoding.logprobs if self.output.echo else None)
        return max((count for count in wanted if count is not None), default=None)

    def without_repeats(self) -> "Prompt":
        """The form in which a prompt is sent: only the first of an input's `n` choices carries its token ids."""
        if len(self.sequences) < 2:
            return self
        compact = copy(self)
        compact.sequences = self.sequences[:1] + [
            replace(sequence, packed_prompt=b"") if sequence.packed_prompt is previous.packed_prompt else sequence
            for previous, sequence in pairwise(self.sequences)
        ]
        return compact


class Tokenized(Tolerant):
    token_ids: list[int]
    spellings: list[str] | None
    """Each token as the vocabulary writes it, if asked for."""
    images: list[PromptImage] = field(default_factory=list)
