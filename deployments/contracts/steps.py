"""What Generate sends to Postprocess."""

from typing import Literal

from msgspec import Struct

FinishReason = Literal["stop", "length"]

LOWEST_LOGPROB = -9999.0
"""Stands for minus infinity, which JSON cannot carry."""


class Accepted(Struct, array_like=True, tag=0):
    """The first item of a call, sent before prefill. A refusal ends the call with an error instead."""

    replica: str = ""
    """The id of the Generate replica, for the request log."""
    is_held: bool = False
    """Whether the prompt waits outside the engine for a place in the KV cache."""
    conversation: str = ""
    """The replica's name for the conversation that the prompt belongs to. It is empty if nothing is scheduled."""
    shared_tokens: int = 0
    """How much of the prompt repeats that conversation's last one, whether or not it is still cached."""


class Score(Struct, array_like=True):
    """A token's log-probability and the likeliest tokens in its place, best first."""

    logprob: float
    top: list[tuple[int, float]]


class Step(Struct, array_like=True, tag=1):
    """New tokens of one choice. When `finish` is "stop", the last of them is the stop token."""

    choice: int
    token_ids: list[int]
    finish: FinishReason | None = None
    cached_tokens: int = 0
    """How much of the prompt came from the engine's prefix cache."""
    scores: list[Score] | None = None
    prompt_scores: list[Score] | None = None
    """On the first step of an echoed prompt: one for each of its tokens but the first."""
    held_ms: int = 0
    """On the first step of a call: how long the prompt was held."""


class PooledStep(Step, tag=2):
    """The only step of a model that does not generate."""

    vector: bytes = b""
    """As float32, before any normalisation or sigmoid."""


GenerateItem = Accepted | Step | PooledStep
