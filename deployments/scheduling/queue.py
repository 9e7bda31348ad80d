"""The held turns, and when each must be admitted."""

import math

from deployments.scheduling.conversations import Turn
from deployments.scheduling.estimates import PrefillTime

ROTATION_TIME = 0.05
"""Turns are admitted before their bound while their prefills take under this share of the engine's time."""
_SPACING = 1.2, 1.5
"""Admissions are planned this many times their prefill apart, and more in this range the more time there is.

Prefills that follow each other closely leave no steps for decoding, and the cache then fills with unfinished turns.
"""


class HeldQueue:
    def __init__(self, max_hold_s: float, prefill: PrefillTime) -> None:
        self.turns: list[Turn] = []
        self._max_hold_s = max_hold_s
        self._prefill = prefill

    def schedule(self) -> list[tuple[float, Turn]]:
        """The latest time for each turn at which its prefill keeps no later one over its bound, earliest first."""
        self.turns.sort(key=lambda turn: turn.deadline)
        total_s = sum(self._prefill.seconds(turn.cold) for turn in self.turns)
        worthwhile_s = total_s / ROTATION_TIME or math.inf
        spacing = min(max(0.8 * self._max_hold_s / (total_s or 1), _SPACING[0]), _SPACING[1])
        start, schedule = math.inf, []
        for turn in reversed(self.turns):
            before_next = start - spacing * self._prefill.seconds(turn.cold)
            start = min(turn.deadline, turn.arrived_at + worthwhile_s, before_next)
            schedule.append((start, turn))
        return schedule[::-1]

    def due_within(self, seconds: float, now: float) -> list[Turn]:
        """The turns that must be admitted so soon, as far as the engine can prefill them by then."""
        due: list[Turn] = []
        prefill_s = 0.0
        for start, turn in self.schedule():
            if start > now + seconds or prefill_s > seconds:
                break
            due.append(turn)
            prefill_s += self._prefill.seconds(turn.cold)
        return due
