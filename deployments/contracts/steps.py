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


GenerateItem = Accepted | Step
