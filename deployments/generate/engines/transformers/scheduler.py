"""Deciding which tokens go into each pass of the model."""

import logging
from typing import Any

import torch

from deployments.contracts.errors import BatonError
from deployments.contracts.steps import Score, Step
from deployments.generate.engines.base import Job
from deployments.generate.engines.transformers.runners import Chunk, Runner
from deployments.generate.engines.transformers.sampler import Sampler, score_tokens
from deployments.generate.grammar.matcher import Matcher

logger = logging.getLogger("ray.serve")

_TOKENS_PER_COST = 2048


class Slot:
    """A job and its progress."""

    def __init__(self, job: Job, matcher: Matcher | None = None) -> None:
        self.job = job
        self.abandoned = False
        """Set from another thread. The slot is freed before the next pass."""
        self.token_ids = job.token_ids()
        self.state: Any = None
        self.computed = 0
        self.cached = 0
        self._sampler = Sampler(job, matcher)
        self._prompt_scores: list[Score] | None = [] if job.score_prompt else None

    @property
    def pending(self) -> int:
        return len(self.token_ids) - self.computed

    def chunk(self, size: int) -> Chunk:
        logits = size if self._prompt_scores is not None else int(size == self.pending)
        return Chunk(self.state, self.token_ids[self.computed : self.computed + size], logits)

    def advance(self, size: int, logits: torch.Tensor) -> Step | None:
        """Take in the result of a chunk. There is no step until the whole prompt has been read."""
        job = self.job
        alternatives = job.decoding.logprobs
        if self._prompt_scores is not None:
            following = self.token_ids[self.computed + 1 : self.computed + 1 + size]
            self._prompt_scores += score_tokens(logits[: len(following)], following, alternatives or 0)
        self.computed += size
        if self.pending:
            return None
        token_id = self._sampler.draw(logits[-1])
        self.token_ids.append(token_id)
        finish = job.finish_reason(token_id, len(self.token_ids) - job.sequence.prompt_length)
        scores = None if alternatives is None else score_tokens(logits[-1:], [token_id], alternatives)
        prompt_scores, self._prompt_scores = self._prompt_scores, None
        return Step(job.sequence.choice, [token_id], finish, self.cached, scores, prompt_scores)


class Scheduler:
    """Sequences join and leave between passes. Prompts are read in chunks, so a long one stalls nobody."""

    def __init__(self, runner: Runner, max_sequences: int, max_prompt_tokens: int) -> None:
        self._runner = runner
        self._max_sequences = max_sequences
        self._max_prompt_tokens = max_prompt_tokens
        self._waiting: list[Slot] = []
        self._active: list[Slot] = []

    def __len__(self) -> int:
        return len(self._waiting) + len(self._active)

    @property
    def active(self) -> int:
        return len(self._active)

    def add(self, slot: Slot) -> None:
        self._waiting.append(slot)

    def step(self) -> list[tuple[Slot, Step | BatonError]]:
        self._admit()
        plan = self._plan()
        if not plan:
            return []
        results: list[tuple[Slot, Step | BatonError]] = []
        for (slot, size), logits in zip(plan, self._runner.forward([s.chunk(n) for s, n in plan]), strict=True):
            try:
                result: Step | BatonError | None = slot.advance(size, logits)
            except BatonError as error:
                result = error
            except Exception:
                logger.exception("Sampling failed.")
                result = BatonError("The engine failed while generating the reply.")
            if size > 1 and slot.pending <= 1 and self._waiting:
                self._remember(slot)
            if result is not None:
                results.append((slot, result))
                if isinstance(result, BatonError) or result.finish:
                    self._release(slot)
        return results

    def _admit(self) -> None:
        for slot in [slot for slot in self._active if slot.abandoned]:
            self._release(slot)
        waiting = sorted((slot for slot in self._waiting if not slot.abandoned), key=lambda s: s.job.decoding.priority)
        self._waiting = []
        for slot in waiting:
            if len(self._active) == self._max_sequences or self._has_twin(slot):
                self._waiting.append(slot)
                continue
            # The last token is always run, because its logits are needed. So is a prompt that is scored.
            reusable = [] if slot.job.score_prompt else slot.token_ids[:-1]
            slot.state, slot.cached = self._runner.begin(slot.job.decoding.cache_salt, reusable)
            slot.computed = slot.cached
            self._active.append(slot)

    def _has_twin(self, slot: Slot) -> bool:
        """Whether another choice is reading the same long prompt, which this one can then take from the cache."""
        sequence, salt = slot.job.sequence, slot.job.decoding.cache_salt
        return sequence.prompt_length > self._max_prompt_tokens and any(
            other.pending > 1
            and other.job.sequence.packed_prompt == sequence.packed_prompt
            and other.job.decoding.cache_salt == salt
            for other in self._active
        )

    def _plan(self) -> list[tuple[Slot, int]]:
        """One token of each decoding sequence, and a bounded number of prompt tokens, the shortest rest first."""
        plan = [(slot, 1) for slot in self._active if slot.pending == 1]
        budget = self._max_prompt_tokens
        for slot in sorted(self._active, key=lambda slot: (slot.job.decoding.priority, slot.pending)):
            if slot.pending > 1 and budget:
                # Attention makes a token dearer the later it stands, and a long pass delays every cancellation.
                cost = 1 + slot.computed // _TOKENS_PER_COST
                size = min(slot.pending, max(1, budget // cost))
                plan.append((slot, size))
                budget = max(0, budget - size * cost)
        return plan

    def _release(self, slot: Slot) -> None:
        self._active.remove(slot)
        self._remember(slot)
        slot.state = None

    def _remember(self, slot: Slot) -> None:
        self._runner.remember(slot.job.decoding.cache_salt, slot.token_ids, slot.state)
