"""The points that the benchmark measures, and which of them run together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

FIT = 22
"""How many histories fit the simulated cache. On a real GPU, all counts of agents follow its capacity."""


@dataclass(frozen=True)
class Setup:
    """One running server, which takes its points in turn."""

    max_hold_s: int | None
    """Unscaled. None stands for `vllm serve`."""
    is_mild: bool = False
    replicas: int = 1

    @property
    def is_baton(self) -> bool:
        return self.max_hold_s is not None

    @property
    def name(self) -> str:
        server = f"baton{self.max_hold_s}" if self.is_baton else "vllm"
        return f"{'mild' if self.is_mild else 'steep'}-{server}{f'x{self.replicas}' if self.replicas > 1 else ''}"

    @property
    def title(self) -> str:
        if not self.is_baton:
            return "vllm serve"
        gate = f"max_hold_s {self.max_hold_s}" if self.max_hold_s else "gate off"
        return f"Baton, {gate}{f', {self.replicas} replicas' if self.replicas > 1 else ''}"


@dataclass(frozen=True)
class Point:
    setup: Setup
    agents: int
    loses_replica: bool = False

    @property
    def name(self) -> str:
        return f"{self.setup.name}-{self.agents}"

    @property
    def has_chats(self) -> bool:
        """The short requests add a thousandth to the prefill, so they need no points of their own."""
        return self.agents == 2 * FIT and not self.setup.is_mild


VLLM, BATON, PATIENT, GATE_OFF = Setup(None), Setup(240), Setup(540), Setup(0)
MILD_VLLM, MILD_BATON = replace(VLLM, is_mild=True), replace(BATON, is_mild=True)
KILLED = Point(replace(BATON, replicas=3), 6 * FIT, loses_replica=True)
TWO_REPLICAS = Point(replace(BATON, replicas=2), 6 * FIT)

SWEEP = {
    VLLM: (11, 16, 22, 33, 44, 88),
    BATON: (11, 16, 22, 33, 44, 88),
    PATIENT: (22, 33, 44, 88),
    MILD_VLLM: (11, 22, 33, 44, 88),
    MILD_BATON: (11, 22, 33, 44, 88),
}
_FOR_TARGETS = [
    # The first two are compared to within 3%, so they should run together and meet the same noise.
    *(Point(setup, 11) for setup in (BATON, GATE_OFF)),
    *(Point(setup, 44) for setup in (VLLM, BATON, PATIENT, MILD_VLLM)),
    *(Point(setup, 88) for setup in (VLLM, PATIENT)),
    Point(MILD_BATON, 44),
    Point(PATIENT, 22),
    Point(PATIENT, 33),
    TWO_REPLICAS,
    KILLED,
]
_FOR_THE_PLOT = sorted((Point(setup, n) for setup, counts in SWEEP.items() for n in counts), key=lambda p: -p.agents)
POINTS = list(dict.fromkeys(_FOR_TARGETS + _FOR_THE_PLOT))


def rounds(points: Sequence[Point], jobs: int) -> Iterator[list[Point]]:
    """The points in groups that run at once, each on its own server, with at most `jobs` engines at work.

    With one job, each server takes all its points in a row, since a real GPU has no room for an idle one.
    """
    setups = [point.setup for point in points]
    left = sorted(points, key=lambda point: setups.index(point.setup)) if jobs == 1 else list(points)
    while left:
        group = [left[0]]
        for point in left[1:]:
            engines = sum(each.setup.replicas for each in (*group, point))
            if engines <= jobs and all(point.setup != each.setup for each in group):
                group.append(point)
        left = [point for point in left if point not in group]
        yield group
