"""The contract that every engine meets. `tests/generate/engines/test_contract.py` checks it."""

from array import array
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from deployments.contracts.capacity import Capacity
from deployments.contracts.media import PromptImage, marked_ids
from deployments.contracts.prompt import Sequence
from deployments.contracts.request import Decoding, Sampling
from deployments.contracts.steps import FinishReason, Step
from deployments.contracts.token_ids import pack_ids

DEAD = "The model's engine has died. Its replica is being replaced."
NO_ADAPTERS = "The model's engine serves no adapters."
MAX_LISTED_IDS = 1024
"""The most ids that `allowed_token_ids` or `logit_bias` may hold. This is vLLM's limit."""


@dataclass(frozen=True)
class Job:
    """One sequence to generate. It has room for at least one more token."""

    sequence: Sequence
    sampling: Sampling
    decoding: Decoding
    stop_token_ids: frozenset[int]
    """The whole stop set. An engine adds nothing to it, and ignores what `decoding` says about stopping."""
    score_prompt: bool = False
    grammar: str | None = None
    """An xgrammar structural tag for the whole reply. Stop tokens are masked until it is complete."""
    adapter: str | None = None
    trace: dict[str, str] = field(default_factory=dict)
    rank: int | None = None
    """The data-parallel rank to run on. With None, the engine chooses."""
    images: tuple[PromptImage, ...] = ()
    pixels: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """Of all the images, by their keys, as `ImageProcessor.compressed` made them."""

    @property
    def prompt_alternatives(self) -> int:
        given = self.decoding.prompt_logprobs
        return (self.decoding.logprobs or 0) if given is None else given

    def token_ids(self) -> memoryview:
        """The prompt's ids and those generated before, still packed. Only a resumed sequence's are copied."""
        return memoryview(self.sequence.packed_prompt + pack_ids(self.sequence.generated_ids)).cast("i")

    def marked_ids(self) -> "array[int]":
        """`token_ids` for a prefix cache, in which two images must differ."""
        return marked_ids(array("i", self.token_ids().tobytes()), self.images)

    def bias_with_past_penalties(self) -> dict[int, float]:
        """Return `logit_bias` with the frequency and presence penalties of the tokens already generated added.

        An engine that takes a resumed sequence as a longer prompt would otherwise forget those penalties.
        """
        bias, sampling = dict(self.decoding.logit_bias), self.sampling
        if sampling.frequency_penalty or sampling.presence_penalty:
            for token, count in Counter(self.sequence.generated_ids).most_common():
                if token in bias or len(bias) < MAX_LISTED_IDS:
                    bias[token] = bias.get(token, 0) - sampling.frequency_penalty * count - sampling.presence_penalty
        # `resume_with_grammar` adds its bans last, so the cut to the limit keeps the end.
        return dict(list(bias.items())[-MAX_LISTED_IDS:])

    def finish_reason(self, token_id: int, count: int) -> FinishReason | None:
        """Why the reply ends if this is its `count`th token, or None if it goes on."""
        if token_id in self.stop_token_ids:
            return "stop"
        return "length" if count >= self.sequence.max_tokens else None


@dataclass(frozen=True)
class EngineLoad:
    running: float
    waiting: float
    kv_use: float = 0
    """The fraction of the KV cache in use. Only vLLM has a cache of fixed size."""


class Engine(Protocol):
    """An inference engine. It is used from one event loop, which it never blocks, and raises only `BatonError`s."""

    resumes_grammars: bool
    """Whether a job may have both a grammar and generated tokens."""

    async def prepare(self) -> None:
        """Finish the part of start-up that needs the event loop. Raise a `SettingsError` if the engine cannot serve."""

    def capacities(self) -> list[Capacity]:
        """The prefix cache of each data-parallel rank. It is empty if there is no such cache of a fixed size."""

    def max_sequences(self) -> int | None:
        """How many sequences it runs at once, if there is a limit."""

    def reload_seconds(self, rank: int) -> float:
        """How long a rank has spent so far on copying blocks back from host memory."""

    async def add_adapter(self, name: str, folder: Path) -> None:
        """Load a LoRA adapter for the jobs that name it, or raise `InvalidRequest`."""

    async def check(self, job: Job) -> None:
        """Raise the error with which `run` would refuse a job, so that a job can be accepted before it runs."""

    def run(self, job: Job) -> AbstractAsyncContextManager[AsyncIterator[Step]]:
        """Run a job. Entering the context accepts or refuses it before prefill, and leaving frees its batch slot.

        The steps hold only new tokens, and the last one has a `finish`.
        """

    def running(self) -> int:
        """How many jobs hold a slot or wait for one."""

    def load(self) -> EngineLoad: ...

    def passes(self) -> int:
        """A count of forward passes. It shows progress that yields no token, such as a long prefill."""

    def check_health(self) -> None:
        """Raise `EngineDead` if the engine has died."""

    def close(self) -> None: ...
