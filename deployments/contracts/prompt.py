"""What Preprocess makes of a request, and what Postprocess and Generate are called with."""

from msgspec import Struct, field

from deployments.contracts.request import Decoding, Output, Sampling


class Sequence(Struct, kw_only=True):
    """One choice. To resume it, send it again with `generated_ids` filled in."""

    choice: int
    prompt_ids: list[int]
    max_tokens: int
    """The limit for the whole reply, `generated_ids` included."""
    seed: int | None = None
    generated_ids: list[int] = field(default_factory=list)


class Prompt(Struct, kw_only=True):
    model: str
    sequences: list[Sequence]
    sampling: Sampling = field(default_factory=Sampling)
    decoding: Decoding = field(default_factory=Decoding)
    output: Output = field(default_factory=Output)
    starts_in_reasoning: bool = False


class Tokenized(Struct):
    token_ids: list[int]
    spellings: list[str] | None
    """Each token as the vocabulary writes it, if asked for."""
