"""Runs a prompt's sequences on an engine, with the admission limit, stop set and grammar that all engines share."""

import asyncio
import dataclasses
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from deployments.contracts.errors import AlreadyDead, EngineDead, InvalidRequest, MissingMedia, Unavailable
from deployments.contracts.prompt import Prompt, Sequence
from deployments.contracts.steps import Accepted, GenerateItem, Step
from deployments.generate.adapters import LoadedAdapters
from deployments.generate.engines.base import DEAD, Engine, EngineLoad, Job
from deployments.generate.fair_slots import FairSlots
from deployments.generate.gate import Gate, Ticket
from deployments.generate.grammar.cache import GrammarCache
from deployments.generate.grammar_resume import resume_with_grammar
from deployments.generate.spare import SpareCapacity
from deployments.generate.stop_tokens import end_token_ids, stop_token_ids
from deployments.model.loading import Model
from deployments.runtime.lanes import is_full_for
from deployments.runtime.memory import Cache
from deployments.runtime.pace import Pace

if TYPE_CHECKING:
    from deployments.generate.grammar.matcher import MatcherFactory

logger = logging.getLogger("ray.serve")

_STALL_CHECKS = 10
_FULL = 0.9
"""Above this share of the KV cache, the lines of a batch would evict the histories of agents."""


class Generator:
    def __init__(self, model: Model, engine: Engine, replica: str = "") -> None:
        self._model = model
        self._engine = engine
        self._replica = replica
        self._end_ids = end_token_ids(model)
        self.gate = Gate(model.spec, engine)
        self._built = GrammarCache(model)
        self._pixels: Cache[str, bytes] = Cache("pixels")
        self._running: set[asyncio.Timeout] = set()
        self._unstarted: Counter[str | None] = Counter()
        """For each key, how many admitted sequences have not produced a token yet. `max_waiting` bounds this."""
        self._fair_slots: FairSlots | None = None
        self._adapters = LoadedAdapters(engine)
        self.spare = SpareCapacity(engine.max_sequences(), self._is_engine_wanted, model.spec.pooling is not None)
        self._steps = 0
        self._is_stalled = False

    async def generate(self, prompt: Prompt, send: Callable[[GenerateItem], None]) -> None:
        """Send `Accepted` once the engine has taken every sequence or the gate holds them, and then their steps."""
        try:
            self.check_health()
        except EngineDead:
            raise AlreadyDead(DEAD) from None
        if prompt.affinity.is_spare:
            await self._generate_spare(prompt, send)
            return
        self.spare.begin_interactive()
        try:
            await self._generate(prompt, send)
        finally:
            self.spare.end_interactive(prompt.sequences[0].prompt_length)

    async def _generate_spare(self, prompt: Prompt, send: Callable[[GenerateItem], None]) -> None:
        """It is accepted at once, since it may wait for hours. It never takes a place among the conversations."""
        send(Accepted(self._replica))

        def forward(step: Step) -> None:
            self._steps += 1
            send(step)

        async def run(sequence: Sequence, job: Job) -> None:
            async with (
                self.spare.place(prompt.affinity.owner) as started,
                self._watched(),
                await self._open(job) as steps,
            ):
                await _pump(sequence, steps, forward, started)

        await _all([partial(run, *pair) for pair in zip(prompt.sequences, await self._jobs(prompt), strict=True)])

    def _is_engine_wanted(self) -> bool:
        demand = self.gate.demand()
        return self._unstarted.total() > 0 or demand.held > 0 or demand.working_set > _FULL * demand.capacity

    @asynccontextmanager
    async def _watched(self) -> AsyncIterator[None]:
        """The block fails if the engine stalls."""
        self.check_health()
        try:
            async with asyncio.timeout(None) as scope:
                self._running.add(scope)
                try:
                    yield
                finally:
                    self._running.remove(scope)
        except TimeoutError:
            raise EngineDead(DEAD) from None

    async def _generate(self, prompt: Prompt, send: Callable[[GenerateItem], None]) -> None:
        limit, tenant = self._model.spec.max_waiting, prompt.affinity.tenant
        if is_full_for(tenant, self._unstarted, limit) and not _was_admitted(prompt):
            raise Unavailable(f"The model is overloaded: {limit} requests wait for its engine.")
        unstarted = {sequence.choice for sequence in prompt.sequences}
        self._unstarted[tenant] += len(unstarted)
        ticket: Ticket | None = None

        def forward(step: Step) -> None:
            self._steps += 1
            if unstarted and step.choice in unstarted:
                unstarted.remove(step.choice)
                self._unstarted[tenant] -= 1
            if ticket:
                self.gate.note(ticket, step)
            send(step)

        try:
            jobs = await self._jobs(prompt)
            with self.gate.enter(prompt) if self.gate.schedulers else nullcontext() as ticket:
                accepted = Accepted(self._replica)
                if ticket:
                    accepted = Accepted(self._replica, bool(ticket.released), ticket.conversation, ticket.turn.shared)
                    if len(self.gate.schedulers) > 1:
                        jobs = [dataclasses.replace(job, rank=ticket.rank) for job in jobs]
                    if accepted.is_held:
                        await self._hold(prompt, jobs, ticket, lambda: send(accepted))
                async with self._watched():
                    run = self._run_fairly if tenant else self._run
                    await run(prompt, jobs, lambda: None if accepted.is_held else send(accepted), forward)
        finally:
            self._unstarted[tenant] -= len(unstarted)

    async def _hold(self, prompt: Prompt, jobs: list[Job], ticket: Ticket, accept: Callable[[], None]) -> None:
        """Accept a prompt that the engine would accept, so that its client gets headers, and wait for its place."""
        self.gate.check_room(_was_admitted(prompt), tenant := prompt.affinity.tenant)
        await self._check(jobs)
        accept()
        self._unstarted[tenant] -= len(jobs)  # The gate has its own limit, so that it keeps no resident's turn out.
        try:
            await self.gate.wait(ticket)
        finally:
            self._unstarted[tenant] += len(jobs)

    async def _check(self, jobs: list[Job]) -> None:
        pace = Pace()
        for job in {id(job.sequence.packed_prompt): job for job in jobs}.values():
            await self._engine.check(job)
            await pace.step()

    def load(self) -> EngineLoad:
        load = self._engine.load()
        return dataclasses.replace(load, waiting=load.waiting + self._fair_slots.waiting) if self._fair_slots else load

    def check_health(self) -> None:
        if self._is_stalled:
            raise EngineDead(DEAD)
        self._engine.check_health()

    async def watch(self) -> None:
        """Declare the engine dead, and fail its requests, if its work makes no progress for `stall_timeout_s`."""
        timeout_s, before, idle_checks = self._model.spec.stall_timeout_s, None, 0
        while idle_checks < _STALL_CHECKS:
            await asyncio.sleep(timeout_s / _STALL_CHECKS)
            now = (self._steps, self._engine.passes()) if self._running else None
            before, idle_checks = now, idle_checks + 1 if now is not None and now == before else 0
        logger.error("The engine has made no progress for %g s, and counts as dead.", timeout_s)
        self._is_stalled = True
        for scope in self._running:
            scope.reschedule(0)

    async def _jobs(self, prompt: Prompt) -> list[Job]:
        allowed, stop_ids = prompt.decoding.allowed_token_ids, stop_token_ids(self._end_ids, prompt.decoding)
        if allowed and prompt.decoding.min_tokens and stop_ids.issuperset(allowed):
            raise InvalidRequest("`allowed_token_ids` has only stop tokens, which `min_tokens` forbids.", "min_tokens")
        adapter = None if prompt.model == self._model.spec.name else prompt.model
        if prompt.adapter:
            adapter = await self._adapters.name_of(prompt.adapter)
        elif adapter and adapter not in self._model.spec.adapters:
            raise Unavailable(f"The adapter {adapter!r} is being deployed.")
        pixels = self._pixels_of(prompt) if prompt.images else None
        grammar = await self._built.grammar(prompt) if self._needs_grammar(prompt) else None
        jobs = [_job(prompt, sequence, stop_ids, grammar, adapter) for sequence in prompt.sequences]
        return (
            [dataclasses.replace(job, images=tuple(prompt.images), pixels=pixels) for job in jobs] if pixels else jobs
        )

    def _pixels_of(self, prompt: Prompt) -> dict[str, bytes]:
        if self._model.spec.vision is None:
            raise InvalidRequest("The prompt has images, but the model is now served without its vision tower.")
        for key, pixels in prompt.pixels.items():
            self._pixels.put(key, pixels)
        found = {image.key: prompt.pixels.get(image.key) or self._pixels.get(image.key) for image in prompt.images}
        if missing := [key for key, pixels in found.items() if pixels is None]:
            raise MissingMedia.of(missing)
        return {key: pixels for key, pixels in found.items() if pixels}

    async def _run(
        self, prompt: Prompt, jobs: list[Job], accept: Callable[[], None], send: Callable[[Step], None]
    ) -> None:
        async with AsyncExitStack() as running:
            streams, pace = [], Pace()
            for job in jobs:
                streams.append(await running.enter_async_context(await self._open(job)))
                await pace.step()
            accept()
            await _all([partial(_pump, *pair, send) for pair in zip(prompt.sequences, streams, strict=True)])

    async def _run_fairly(
        self, prompt: Prompt, jobs: list[Job], accept: Callable[[], None], send: Callable[[Step], None]
    ) -> None:
        """Each sequence waits for its key's turn. The engine's checks come first, so that the client gets headers."""
        slots = self._fair_slots = self._fair_slots or FairSlots(
            self._engine.max_sequences(), bool(self._model.spec.pooling)
        )
        if must_wait := len(jobs) > 1 or not slots.has_room(prompt.affinity):
            await self._check(jobs)
            accept()
        opening = asyncio.Lock()

        async def run(sequence: Sequence, job: Job) -> None:
            async with slots.place(prompt.affinity, prompt.decoding.priority) as started, AsyncExitStack() as running:
                async with opening:
                    steps = await running.enter_async_context(await self._open(job))
                    if must_wait:
                        await asyncio.sleep(0)  # With the lock, other requests get a turn between two sequences.
                    else:
                        accept()
                await _pump(sequence, steps, send, started)

        await _all([partial(run, *pair) for pair in zip(prompt.sequences, jobs, strict=True)])

    async def _open(self, job: Job) -> AbstractAsyncContextManager[AsyncIterator[Step]]:
        if (grammar := job.grammar) and job.sequence.generated_ids and not self._engine.resumes_grammars:
            return resume_with_grammar(
                self._engine, job, await asyncio.to_thread(lambda: self._matchers.matcher(grammar, job))
            )
        return self._engine.run(job)

    @cached_property
    def _matchers(self) -> "MatcherFactory":
        from deployments.generate.grammar.matcher import MatcherFactory  # Imports torch, which replay does without.

        return MatcherFactory(self._model)

    def _needs_grammar(self, prompt: Prompt) -> bool:
        spec, constraints = self._model.spec, prompt.constraints
        is_limited = constraints.reasoning_budget is not None and prompt.start in ("either", "reasoning")
        return constraints.format is not None or is_limited or (spec.constrain_tools and bool(prompt.tools))


def _was_admitted(prompt: Prompt) -> bool:
    return prompt.is_admitted or bool(prompt.sequences[0].generated_ids)


def _job(prompt: Prompt, sequence: Sequence, stop_ids: frozenset[int], grammar: str | None, adapter: str | None) -> Job:
    scores = prompt.prompt_alternatives
    return Job(
        sequence=sequence if sequence.max_tokens else replace(sequence, max_tokens=1),
        sampling=prompt.sampling,
        decoding=prompt.decoding if scores is None else replace(prompt.decoding, prompt_logprobs=scores),
        stop_token_ids=stop_ids,
        score_prompt=scores is not None and not sequence.generated_ids,
        grammar=grammar,
        adapter=adapter,
        trace=prompt.trace,
    )


async def _all(work: list[Callable[[], Coroutine[Any, Any, None]]]) -> None:
    if len(work) == 1:
        await work[0]()
        return
    tasks = [asyncio.create_task(each()) for each in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        # The tasks must have stopped reading their streams before those are closed.
        await asyncio.gather(*tasks, return_exceptions=True)


async def _pump(
    sequence: Sequence,
    steps: AsyncIterator[Step],
    send: Callable[[Step], None],
    started: Callable[[], None] | None = None,
) -> None:
    async for step in steps:
        if started:
            started()
            started = None
        # A limit of 0 asks only for the prompt's scores. Engines cannot do that without drawing a token.
        send(step if sequence.max_tokens else replace(step, token_ids=[], scores=step.scores and [], finish="length"))
