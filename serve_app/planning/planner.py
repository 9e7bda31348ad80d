"""Finds how many agents one replica serves without holding, and what more of them cost."""

import statistics
from functools import partial
from typing import NamedTuple

from deployments.contracts.capacity import Capacity
from serve_app.planning.engine import Timing
from serve_app.planning.simulation import Simulation
from serve_app.planning.traffic import Trace

MAX_AGENTS = 1024
"""For one replica. By default, vLLM runs no more sequences at once."""
WAITING = 0.05
"""Agents are served well while they spend at most this share of their time waiting for a first token."""
_SEEDS = 3


class Forecast(NamedTuple):
    """For one replica."""

    agents: int
    tokens_per_s: float
    turns_per_agent_hour: float
    hits: float
    waiting: float
    first_token_p50_s: float
    first_token_p99_s: float


class Planner:
    def __init__(self, traces: list[Trace], capacity: Capacity, timing: Timing, max_hold_s: float) -> None:
        self._simulation = partial(Simulation, traces, capacity, timing, max_hold_s)
        self._forecasts: dict[int, Forecast] = {}
        self._fitting = capacity.tokens / statistics.fmean(exchange.prompt for trace in traces for exchange in trace)

    def forecast(self, agents: int) -> Forecast:
        if agents not in self._forecasts:
            runs = [self._simulation().run(agents, seed) for seed in range(_SEEDS)]
            seconds, waits = (
                sum(run.seconds for run in runs),
                sorted(s for run in runs for s in run.first_token_s) or [0],
            )
            self._forecasts[agents] = Forecast(
                agents,
                sum(run.output_tokens for run in runs) / seconds,
                len(waits) / agents / seconds * 3600,
                sum(run.cached_tokens for run in runs) / (sum(run.prompt_tokens for run in runs) or 1),
                min(sum(waits) / agents / seconds, 1),
                waits[len(waits) // 2],
                waits[len(waits) * 99 // 100],
            )
        return self._forecasts[agents]

    def agents_served_well(self) -> int:
        """To within 5%, and at least 1."""
        good, bad = 1, min(int(self._fitting) + 2, MAX_AGENTS)
        while self.forecast(bad).waiting <= WAITING:
            if bad == MAX_AGENTS:
                return bad
            good, bad = bad, min(bad * 3 // 2, MAX_AGENTS)
        while bad - good > max(good // 20, 1):
            middle = (good + bad) // 2
            good, bad = (middle, bad) if self.forecast(middle).waiting <= WAITING else (good, middle)
        return good
