"""What Preprocess makes of a request, and what Postprocess and Generate are called with."""

from typing import Literal

from msgspec import Struct, field

from deployments.contracts.request import Constraints, Decoding, Output, Sampling, Tool
from deployments.contracts.token_ids import ID_BYTES, unpack_ids

Start = Literal["raw", "content", "either", "reasoning"]
"""Where the reply begins: in text that is not parsed, in the answer, where the model may open reasoning, or in it."""


class Sequence(Struct, kw_only=True):
    """One choice. To resume it, send it again with `generated_ids` filled in."""

    choice: int
    packed_prompt: bytes
    """The prompt's token ids, from `pack_ids`. The choices of one input share this object."""
    max_tokens: int
    """The limit for the whole reply, `generated_ids` included."""
    seed: int | None = None
    generated_ids: list[int] = field(default_factory=list)

    @property
    def prompt_length(self) -> int:
        return len(self.packed_prompt) // ID_BYTES

    @property
    def prompt_ids(self) -> list[int]:
        """Unpacks the whole prompt on every use. A stage that only counts the tokens uses `prompt_length`."""
        return unpack_ids(self.packed_prompt)


class Affinity(Struct, array_like=True):
    """What leads a prompt to the Generate replica that has its prefix cached. See `routing/marks.py`."""

    block_hashes: list[int] = field(default_factory=list)
    """Of the first sequence."""
    hint: int | None = None
    """The mark of the client's name for the conversation."""
    is_retry: bool = False


class Prompt(Struct, kw_only=True):
    model: str
    sequences: list[Sequence]
    sampling: Sampling = field(default_factory=Sampling)
    decoding: Decoding = field(default_factory=Decoding)
    output: Output = field(default_factory=Output)
    constraints: Constraints = field(default_factory=Constraints)
    tools: list[Tool] = field(default_factory=list)
    """All that the prompt declares, without their descriptions."""
    start: Start = "raw"
    past_calls: int = 0
    """The index of the reply's first call, for families that count calls over the whole conversation."""
    is_admitted: bool = False
    """Whether the request has been let in already, so that no bound on a queue applies."""
    trace: dict[str, str] = field(default_factory=dict)
    """The caller's span, as W3C headers."""
    affinity: Affinity = field(default_factory=Affinity)


class Tokenized(Struct):
    token_ids: list[int]
    spellings: list[str] | None
    """Each token as the vocabulary writes it, if asked for."""
