"""The rows that the benchmark prints, in Markdown."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.figures import spread

HEAD = "| Measured | Figure | Target | Result |\n| --- | --- | --- | --- |"


@dataclass(frozen=True)
class Row:
    title: str
    figure: str
    target: str = ""
    is_met: bool | None = None
    """None if the row has no target, or lacks the baseline to judge it by."""

    def __str__(self) -> str:
        result = {True: "met", False: "**missed**", None: ""}[self.is_met]
        return f"| {self.title} | {self.figure} | {self.target} | {result} |"


def ratio_row(title: str, ours: Sequence[float], theirs: Sequence[float], target: float, other: str) -> Row:
    """Of milliseconds. The machine's speed drifts, so each run is set against the other side's run next to it."""
    wanted = f"at most {target} × {other}"
    if not theirs:
        return Row(title, f"{spread(ours)} ms", wanted)
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    figure = f"{spread(ours)} ms against {spread(theirs)}: {spread(ratios, 2)} ×"
    return Row(title, figure, wanted, statistics.median(ratios) <= target)
