"""An engine without weights, for reproducing a parser fault or load-testing the graph.

It plays a script, or else fixed words. A job's grammar is checked, so that a faulty one is refused as on a real engine,
but it does not change what is played.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from deployments.contracts.capacity import Capacity
from deployments.contracts.errors import EngineDead, InvalidRequest
from deployments.contracts.steps import Score, Step
from deployments.generate.engines.arguments import ReplayArgs
from deployments.generate.engines.base import DEAD, NO_ADAPTERS, EngineLoad, Job
from deployments.generate.engines.replay_cache import ReplayCache
from deployments.generate.engines.replay_script import Script
from deployments.generate.grammar.builder import check_grammar
from deployments.generate.stop_tokens import end_token_ids
from deployments.model.loading import Model
from deployments.runtime.memory import Cache, size_of

_WORDS = " the tide comes in and goes out again while small boats wait for water near an old stone wall"


class ReplayEngine:
    resumes_grammars = True

    def __init__(self, model: Model) -> None:
        args = ReplayArgs.model_validate(model.spec.engine_args)
        self._step_s = args.step_ms / 1000
        self._script = Script(args.script, model.tokenizer) if args.script else None
        self._words = model.tokenizer.encode(_WORDS)
        self._end = end_token_ids(model)[:1]
        self._cache = ReplayCache(args.max_cached_tokens)
        self._checked: Cache[str, bool] = Cache("checked_grammars")
        """The grammars that xgrammar has accepted."""
        self._waiting: list[asyncio.Future[None]] = []
        self._running = 0
        self._max_running = args.max_num_seqs
        self._slots = asyncio.Semaphore(args.max_num_seqs or 1)
        self._closed = False

    async def prepare(self) -> None:
        """The constructor has done it all."""

    def capacities(self) -> list[Capacity]:
        """It reads any prompt in one step."""
        return [Capacity(tokens, tokens)] if (tokens := self._cache.tokens) else []

    def max_sequences(self) -> int | None:
        return self._max_running

    def reload_seconds(self, rank: int) -> float:
        return 0

    async def add_adapter(self, name: str, folder: Path) -> None:
        raise InvalidRequest(NO_ADAPTERS)

    async def check(self, job: Job) -> None:
        if job.grammar and self._checked.get(job.grammar) is None:
            await asyncio.to_thread(check_grammar, job.grammar)
            self._checked.put(job.grammar, True, size_of(job.grammar))

    @asynccontextmanager
    async def run(self, job: Job) -> AsyncIterator[AsyncIterator[Step]]:
        await self.check(job)
        self.check_health()
        self._running += 1
        try:
            if self._max_running:
                async with aclosing(self._play_in_slot(job)) as steps:
                    yield steps
            else:
                yield self._play(job)
        finally:
            self._running -= 1

    def running(self) -> int:
        return self._running

    def load(self) -> EngineLoad:
        waiting = max(self._running - (self._max_running or self._running), 0)
        return EngineLoad(self._running - waiting, waiting)

    def passes(self) -> int:
        return 0

    def check_health(self) -> None:
        if self._closed:
            raise EngineDead(DEAD)

    def close(self) -> None:
        self._closed = True

    async def _play_in_slot(self, job: Job) -> AsyncGenerator[Step]:
        async with self._slots:
            async for step in self._play(job):
                yield step

    async def _play(self, job: Job) -> AsyncIterator[Step]:
        sequence = job.sequence
        line = self._script.find(sequence.packed_prompt) if self._script else None
        scripted = [] if line is None else line + self._end
        new_ids: list[int] = []
        count, cached = len(sequence.generated_ids), self._cache.look_up(job)
        prompt_scores = (
            [_certain(token, job.prompt_alternatives) for token in sequence.prompt_ids[1:]]
            if job.score_prompt
            else None
        )
        words, start, decoding = self._words, sequence.prompt_length, job.decoding
        while True:
            await self._next_tick()
            if self._closed:
                raise EngineDead(DEAD)
            token = scripted[count] if count < len(scripted) else words[(start + count) % len(words)]
            if count < decoding.min_tokens and token in job.stop_token_ids:
                token = next((word for word in words if word not in job.stop_token_ids), token)
            count += 1
            if finish := job.finish_reason(token, count):
                self._cache.add(job, new_ids)
            new_ids.append(token)
            scores = None if decoding.logprobs is None else [_certain(token, decoding.logprobs)]
            yield Step(sequence.choice, [token], finish, cached, scores, prompt_scores)
            if finish:
                return
            prompt_scores = None

    def _next_tick(self) -> asyncio.Future[None]:
        """All running jobs wait for the same tick. No timer runs while the engine is idle."""
        if not self._waiting:
            self._loop = asyncio.get_running_loop()
            self._loop.call_later(self._step_s, self._fire)
        self._waiting.append(tick := self._loop.create_future())
        return tick

    def _fire(self) -> None:
        waiting, self._waiting = self._waiting, []
        for tick in waiting:
            if not tick.done():
                tick.set_result(None)


def _certain(token_id: int, alternatives: int) -> Score:
    """A replayed token has no alternative, so its probability is 1."""
    return Score(0.0, [(token_id, 0.0)] if alternatives else [])
