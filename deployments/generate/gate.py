"""Holds a replica's requests outside its engine while their histories do not fit the KV cache.

The decisions are those of `deployments.scheduling`. This module gives it the clock, the requests and their results.
"""

import asyncio
import contextvars
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic

from msgspec.structs import astuple

from deployments.contracts.capacity import Demand
from deployments.contracts.errors import Unavailable
from deployments.contracts.media import marked_ids
from deployments.contracts.model import ModelSpec
from deployments.contracts.prompt import Prompt
from deployments.contracts.steps import Step
from deployments.generate.engines.base import Engine
from deployments.routing.block_hashes import hash_blocks, hash_text
from deployments.runtime.lanes import is_full_for
from deployments.scheduling.conversations import Turn
from deployments.scheduling.policy import Scheduler
from deployments.scheduling.ranks import choose_rank
from deployments.telemetry import metrics


@dataclass(eq=False, slots=True)
class Ticket:
    """One call's passage through the gate."""

    turn: Turn
    rank: int
    conversation: str
    reads_cache: bool
    entered_at: float
    released: asyncio.Event | None
    """None unless the call is held. It is set on admission, and when the replica stops holding."""
    has_token: bool = False


def _turn(prompt: Prompt) -> Turn:
    affinity, first = prompt.affinity, prompt.sequences[0]
    hashes = affinity.packed_hashes
    if not hashes:  # A stored prompt has lost them.
        token_ids = marked_ids(array("i", first.packed_prompt), prompt.images)
        hashes = hash_blocks(token_ids, hash_text(prompt.model, prompt.decoding.cache_salt)).tobytes()
    prompts = {id(sequence.packed_prompt): sequence.prompt_length for sequence in prompt.sequences}
    tokens = sum(prompts.values()) + sum(len(sequence.generated_ids) for sequence in prompt.sequences)
    priority, waited_s = prompt.decoding.priority, affinity.waited_s or 0
    return Turn(hashes, tokens, affinity.owner, priority, waited_s, affinity.hint, weight=affinity.weight or 1)


class Gate:
    def __init__(self, spec: ModelSpec, engine: Engine) -> None:
        self._spec = spec
        self._engine = engine
        self.schedulers = [Scheduler(each, spec.max_hold_s) for each in engine.capacities() if spec.max_hold_s]
        """One for each data-parallel rank, or none if nothing is scheduled."""
        self._held: dict[Turn, asyncio.Event] = {}
        self._wake_up: asyncio.Handle | None = None
        self._is_holding = True
        self._evicted_tokens = metrics.EVICTED_TOKENS.labels(spec.name)
        self._overdue_holds = metrics.OVERDUE_HOLDS.labels(spec.name)

    @contextmanager
    def enter(self, prompt: Prompt) -> Iterator[Ticket]:
        """A call that is held must then `wait`. Leaving the block ends its turn."""
        turn, now = _turn(prompt), monotonic()
        rank = choose_rank(self.schedulers, turn)
        scheduler = self.schedulers[rank]
        scheduler.arrive(turn, now)
        if turn.admitted_at is None:
            self._held[turn] = asyncio.Event()
        name = str(turn.conversation.number * len(self.schedulers) + rank)
        reads_cache = not (prompt.output.echo and prompt.decoding.logprobs is not None)
        try:
            self._advance_soon()
            yield Ticket(turn, rank, name, reads_cache, now, self._held.get(turn))
        finally:
            self._held.pop(turn, None)
            now, reload_s = monotonic(), self._engine.reload_seconds(rank)
            scheduler.room.add_reloads(reload_s, now, scheduler.pauses.lease_s, scheduler.cache.kept.tokens)
            scheduler.end(turn, now)
            self._advance_soon()

    def check_room(self, is_admitted: bool, tenant: str | None = None) -> None:
        """Refuse a call that has just been held, if it is one too many or the replica is stopping."""
        if not self._is_holding:
            raise _stopping()
        others = Counter(turn.owner for turn in self._held) - Counter([tenant])
        is_full = is_full_for(tenant, others, self._spec.max_waiting)
        if len(self._held) > self._spec.max_waiting and is_full and not is_admitted:
            raise Unavailable(f"The model is overloaded: {self._spec.max_waiting} requests wait for its KV cache.")

    async def wait(self, ticket: Ticket) -> None:
        assert ticket.released
        await ticket.released.wait()
        if ticket.turn.admitted_at is None:
            raise _stopping()

    def note(self, ticket: Ticket, step: Step) -> None:
        """For every step of the call, before it is sent."""
        turn = ticket.turn
        turn.generated += len(step.token_ids)
        if not ticket.has_token:
            ticket.has_token = True
            if ticket.released and turn.admitted_at:
                step.held_ms = max(round(1000 * (turn.admitted_at - ticket.entered_at)), 1)
            cached = step.cached_tokens if ticket.reads_cache else None
            if lost := self.schedulers[ticket.rank].first_token(turn, cached, monotonic()):
                self._evicted_tokens.inc(lost)
            self._advance_soon()

    def demand(self) -> Demand:
        now = monotonic()
        return Demand(*map(sum, zip(*(astuple(scheduler.demand(now)) for scheduler in self.schedulers), strict=True)))

    def has_residents(self) -> bool:
        now = monotonic()
        return any(scheduler.has_residents(now) for scheduler in self.schedulers)

    def stop_holding(self) -> None:
        """Send away the calls that are held, and those that would be, so that other replicas take them."""
        self._is_holding = False
        for released in self._held.values():
            released.set()

    def _advance_soon(self) -> None:
        """Once for all that happens in one turn of the event loop."""
        if isinstance(self._wake_up, asyncio.TimerHandle):
            self._wake_up.cancel()
        elif self._wake_up:
            return
        self._wake_up = asyncio.get_running_loop().call_soon(self._advance, context=contextvars.Context())

    def _advance(self) -> None:
        now, self._wake_up = monotonic(), None
        for scheduler in self.schedulers:
            for turn in scheduler.advance(now):
                self._held.pop(turn).set()
                if now - turn.arrived_at > self._spec.max_hold_s + scheduler.tick_s:
                    self._overdue_holds.inc()
        if self._held:
            self._wake_up = asyncio.get_running_loop().call_later(self.schedulers[0].tick_s, self._advance)


def _stopping() -> Unavailable:
    return Unavailable("The replica is stopping, and has no room for this conversation.")
