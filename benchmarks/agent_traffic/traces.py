"""The recorded conversations of a coding agent. They hold sizes and times, and no text."""

import json
import random
import statistics
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

LARGEST_STEP = 10_000
_BLOCKS = 256
"""The traces count shared tokens in whole blocks, so a count that falls short by less than this is no edit."""
_USERS_PAUSE_S = 300


class Turn(NamedTuple):
    input: int
    shared: int
    output: int
    pause_s: float

    def edits(self, last: "Turn") -> bool:
        return self.shared < last.input - _BLOCKS

    @property
    def is_users(self) -> bool:
        """Whether the pause was so long that a person, and not a tool, must have ended it."""
        return self.pause_s >= _USERS_PAUSE_S


class Step(NamedTuple):
    """What a turn adds to a history: the model's last output, and a tool's result or the user's next message."""

    tokens: int
    output: int
    is_users: bool = False


class Traces:
    """Reads JSON Lines, in which `turns` lists `[input tokens, shared tokens, output tokens, seconds before]`."""

    def __init__(self, file: Path) -> None:
        lines = filter(str.strip, file.read_text().splitlines())
        self.conversations = [[Turn(*turn) for turn in json.loads(line)["turns"]] for line in lines]
        self._steps = [
            Step(turn.input - last.input, last.output, turn.is_users)
            for turns in self.conversations
            for last, turn in pairwise(turns)
            if not turn.edits(last) and 0 < turn.input - last.input <= LARGEST_STEP
        ]
        low, _, high = statistics.quantiles(step.tokens for step in self._steps)
        self._typical = [step for step in self._steps if low <= step.tokens <= high]

    def steps(self, seed: str) -> Iterator[Step]:
        """Endless steps, drawn from the turns that only add to their history."""
        return _drawn(self._steps, seed)

    def typical_steps(self, seed: str) -> Iterator[Step]:
        """The same from the middle half by size, so that a few of them stand for the median turn."""
        return _drawn(self._typical, seed)


def _drawn(steps: list[Step], seed: str) -> Iterator[Step]:
    chance = random.Random(seed)
    while True:
        yield chance.choice(steps)
