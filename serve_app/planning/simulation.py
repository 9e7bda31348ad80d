"""Runs agents in a closed loop against Baton's own scheduler and a model of an engine, on a simulated clock."""

import heapq
import random
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from deployments.contracts.capacity import Capacity
from deployments.routing.block_hashes import BLOCK
from deployments.scheduling.conversations import Turn
from deployments.scheduling.policy import Scheduler
from serve_app.planning.engine import EngineModel, Request, Timing
from serve_app.planning.traffic import Exchange, Trace

WARM_UP_S = 600
MEASURED_S = 3600
_JOINING_S = 60
_MAX_TURNS = 6000
"""Busy traffic is measured for fewer seconds, after a warm-up of a third as many turns."""


@dataclass
class Outcome:
    """What happened on one replica after the warm-up."""

    seconds: float = 0
    output_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    first_token_s: list[float] = field(default_factory=list)
    """For each turn. One that still waits at the end counts with its wait so far."""
    longest_hold_s: float = 0
    held_s: list[float] = field(default_factory=list)
    """For each agent."""


class _Agent:
    def __init__(self, number: int, trace: Trace, traces: list[Trace], seed: int, histories: Iterator[int]) -> None:
        self.number = number
        self.sent_at = 0.0
        self._chance = random.Random(f"{seed} {number}")
        self._traces = traces
        self._histories = histories
        self._hashes = array("q")
        # It joins at a random turn, so that the sizes are those of a steady state from the start.
        self._begin(trace[self._chance.randrange(len(trace)) :])
        self.joins_at = self._chance.uniform(0, min(6 * trace[-1].pause_s, _JOINING_S))

    def _begin(self, trace: Trace) -> None:
        self._exchanges = iter([trace[0]._replace(shared=0), *trace[1:]])
        self.history = next(self._histories)

    def next_exchange(self) -> Exchange:
        while (exchange := next(self._exchanges, None)) is None:
            self._begin(self._chance.choice(self._traces))
        return exchange

    def hashes(self, exchange: Exchange) -> bytes:
        del self._hashes[exchange.shared // BLOCK :]
        new_blocks = exchange.prompt // BLOCK - len(self._hashes)
        self._hashes.frombytes(next(self._histories).to_bytes(8) * new_blocks)
        return self._hashes.tobytes()


class Simulation:
    def __init__(self, traces: list[Trace], capacity: Capacity, timing: Timing, max_hold_s: float) -> None:
        self._traces = traces
        self._engine = EngineModel(capacity, timing)
        self._scheduler = Scheduler(capacity, max_hold_s) if max_hold_s else None
        self._now = self._began_at = self._advance_at = 0.0
        self._arrivals: list[tuple[float, int, Exchange]] = []
        self._requests: dict[Request, tuple[_Agent, Turn]] = {}
        self._held: dict[Turn, Request] = {}
        self._outcome = Outcome()

    def run(self, agents: int, seed: int) -> Outcome:
        histories = count()
        joined = random.Random(seed).choices(self._traces, [len(trace) for trace in self._traces], k=agents)
        everyone = [_Agent(number, trace, self._traces, seed, histories) for number, trace in enumerate(joined)]
        self._arrivals = sorted((agent.joins_at, agent.number, agent.next_exchange()) for agent in everyone)
        self._measure(everyone, WARM_UP_S, _MAX_TURNS // 3)
        return self._measure(everyone, MEASURED_S, _MAX_TURNS)

    def _measure(self, everyone: list[_Agent], seconds: float, turns: int) -> Outcome:
        self._outcome, self._began_at = Outcome(held_s=[0.0] * len(everyone)), self._now
        while self._now < self._began_at + seconds and len(self._outcome.first_token_s) < turns:
            while self._arrivals and self._arrivals[0][0] <= self._now:
                sent_at, number, exchange = heapq.heappop(self._arrivals)
                self._send(everyone[number], exchange, sent_at)
            if self._scheduler and self._now >= self._advance_at:
                self._advance_at = self._now + self._scheduler.tick_s
                for turn in self._scheduler.advance(self._now):
                    self._count_hold(request := self._held.pop(turn))
                    self._engine.waiting.append(request)
            self._step()
        for request in self._held.values():
            self._count_hold(request)
        waiting = (agent for request, (agent, _) in self._requests.items() if not request.generated)
        self._outcome.first_token_s += [self._now - agent.sent_at for agent in waiting]
        self._outcome.seconds = self._now - self._began_at
        return self._outcome

    def _send(self, agent: _Agent, exchange: Exchange, sent_at: float) -> None:
        agent.sent_at = sent_at
        request = Request(agent.history, exchange.prompt, exchange.shared, max(exchange.output, 1))
        self._requests[request] = agent, (turn := Turn(agent.hashes(exchange), exchange.prompt))
        if self._scheduler:
            self._scheduler.arrive(turn, self._now)
        if self._scheduler and turn.admitted_at is None:
            self._held[turn] = request
        else:
            self._engine.waiting.append(request)

    def _count_hold(self, request: Request) -> None:
        agent, turn = self._requests[request]
        self._outcome.held_s[agent.number] += self._now - max(turn.arrived_at, self._began_at)
        self._outcome.longest_hold_s = max(self._outcome.longest_hold_s, self._now - turn.arrived_at)

    def _step(self) -> None:
        longest_s = self._arrivals[0][0] - self._now if self._arrivals else MEASURED_S
        if self._held:
            longest_s = min(longest_s, max(self._advance_at - self._now, 0))
        seconds, tokens, started = self._engine.step(longest_s)
        self._now = now = self._now + seconds
        outcome = self._outcome
        outcome.output_tokens += tokens
        for request in started:
            agent, turn = self._requests[request]
            outcome.prompt_tokens += request.prompt
            outcome.cached_tokens += request.cached
            outcome.first_token_s.append(now - agent.sent_at)
            if self._scheduler:
                self._scheduler.first_token(turn, request.cached, now)
                if request.prompt > 2 * request.cached:
                    self._advance_at = now
        for request in self._engine.take_finished():
            agent, turn = self._requests.pop(request)
            if self._scheduler:
                turn.generated = request.generated
                self._scheduler.end(turn, now)
            exchange = agent.next_exchange()
            heapq.heappush(self._arrivals, (now + exchange.pause_s, agent.number, exchange))
