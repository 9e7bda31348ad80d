"""The targets, and whether the figures meet them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.cliff.figures import Figures
from benchmarks.cliff.points import (
    BATON,
    FIT,
    GATE_OFF,
    KILLED,
    MILD_BATON,
    MILD_VLLM,
    PATIENT,
    SWEEP,
    TWO_REPLICAS,
    VLLM,
    Point,
)

Measured = dict[str, Figures]
"""By the point's name."""


@dataclass(frozen=True)
class Target:
    title: str
    points: list[Point]
    figure: Callable[..., float]
    """It takes the figures of those points."""
    at_least: float = -math.inf
    at_most: float = math.inf

    def value(self, measured: Measured) -> float | None:
        if any(point.name not in measured for point in self.points):
            return None
        return self.figure(*(measured[point.name] for point in self.points))

    def is_met(self, measured: Measured) -> bool | None:
        """None if a point is missing."""
        return None if (value := self.value(measured)) is None else self.at_least <= value <= self.at_most


def _ratio(ours: float | None, theirs: float | None) -> float:
    """Without a figure to compare, no target is met."""
    return ours / theirs if ours is not None and theirs else math.nan


def _speed(ours: Figures, *others: Figures) -> float:
    return _ratio(ours.tokens_per_s, max(other.tokens_per_s for other in others))


def _longest(seconds: Callable[[Figures], float]) -> Callable[..., float]:
    return lambda *all_: max(seconds(each) / point.setup.max_hold_s for each, point in zip(all_, _BOUND, strict=True))


_TWICE, _TWICE_PATIENT, _TWICE_VLLM = (Point(setup, 2 * FIT) for setup in (BATON, PATIENT, VLLM))
_FOURFOLD = [Point(setup, 4 * FIT) for setup in (PATIENT, VLLM)]
_MILD = [Point(setup, 2 * FIT) for setup in (MILD_BATON, MILD_VLLM)]
_HALF = [Point(setup, FIT // 2) for setup in (BATON, GATE_OFF)]
_BOUND = [_TWICE, _TWICE_PATIENT, _FOURFOLD[0], _MILD[0], _HALF[0]]

TARGETS = [
    Target(
        "Twice the agents that fit, `max_hold_s` 240: tokens/s ÷ `vllm serve`'s", [_TWICE, _TWICE_VLLM], _speed, 3.5
    ),
    Target("Twice as many, 540: tokens/s ÷ `vllm serve`'s", [_TWICE_PATIENT, _TWICE_VLLM], _speed, 4.5),
    Target(
        "Twice as many, 540: tokens/s ÷ Baton's own peak",
        [_TWICE_PATIENT, *(Point(PATIENT, agents) for agents in SWEEP[PATIENT])],
        _speed,
        0.8,
    ),
    Target("Four times as many, 540: tokens/s ÷ `vllm serve`'s", _FOURFOLD, _speed, 2.5),
    Target("Twice as many, 240, on the mild cliff: tokens/s ÷ `vllm serve`'s", _MILD, _speed, 1.7),
    Target("Half as many as fit: tokens/s ÷ those with the gate off", _HALF, _speed, 0.97, 1.03),
    Target(
        "Half as many as fit: median first token ÷ that with the gate off",
        _HALF,
        lambda on, off: _ratio(on.first_token_s["p50"], off.first_token_s["p50"]),
        0.97,
        1.03,
    ),
    Target(
        "In all of these: the longest hold ÷ `max_hold_s`",
        _BOUND,
        _longest(lambda figures: figures.longest_hold_s),
        at_most=1.1,
    ),
    Target(
        "In all of these: the longest time to a first token ÷ `max_hold_s`",
        _BOUND,
        _longest(lambda figures: figures.first_token_s["max"]),
        at_most=1.1,
    ),
    Target(
        "In all of these: the least time that an agent is admitted ÷ the median agent's",
        _BOUND,
        lambda *all_: min(figures.admitted_ratio for figures in all_),
        0.5,
    ),
    Target(
        "Short chat requests among twice the agents that fit: 95th percentile of the first token ÷ `vllm serve`'s",
        [_TWICE, _TWICE_VLLM],
        lambda ours, theirs: _ratio(ours.chat_p95_s, theirs.chat_p95_s),
        at_most=0.1,
    ),
    Target("Three replicas, one killed midway: failed turns", [KILLED], lambda figures: figures.failed, at_most=0),
    Target(
        "Three replicas, one killed midway: tokens/s afterwards ÷ two replicas' in the same half",
        [KILLED, TWO_REPLICAS],
        lambda ours, theirs: _ratio(ours.late_tokens_per_s, theirs.late_tokens_per_s),
        0.9,
    ),
]
