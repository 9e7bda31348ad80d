"""Continuous batching with chunked prefill: decides which tokens go into each forward pass."""

import logging
from array import array
from typing import Any

import torch

from deployments.contracts.errors import BatonError
from deployments.contracts.media import marked_ids
from deployments.contracts.steps import Score, Step
from deployments.generate.engines.base import Job
from deployments.generate.engines.transformers.images import SequenceImages
from deployments.generate.engines.transformers.runners import Chunk, ModelRunner
from deployments.generate.engines.transformers.sampler import Sampler, score_tokens
from deployments.generate.grammar.matcher import Matcher

logger = logging.getLogger("ray.serve")

_TOKENS_PER_COST = 2048


class ScheduledSequence:
    """A job and its progress."""

    def __init__(self, job: Job, matcher: Matcher | None = None, images: SequenceImages | None = None) -> None:
        self.job = job
        self._images = images
        self.abandoned = False
        """Set by the event loop's thread when the caller leaves. The sequence is dropped before the next pass."""
        self.token_ids = job.token_ids().tolist()
        self.state: Any = None
        self.computed = 0
        self.cached = 0
        self._sampler = Sampler(job, matcher)
        self._prompt_scores: list[Score] | None = [] if job.score_prompt else None

    @property
    def pending(self) -> int:
        return len(self.token_ids) - self.computed

    @property
    def cache_ids(self) -> list[int]:
        return marked_ids(array("i", self.token_ids), self.job.images).tolist() if self._images else self.token_ids

    def chunk(self, size: int) -> Chunk:
        logits = size if self._prompt_scores is not None else int(size == self.pending)
        return Chunk(
            self.state, self.token_ids[self.computed : self.computed + size], logits, self._images, self.computed
        )

    def advance(self, size: int, logits: torch.Tensor) -> Step | None:
        """Take the logits of a chunk, and sample a token if prefill is complete. Until then, return None."""
        job = self.job
        alternatives = job.decoding.logprobs
        if self._prompt_scores is not None:
            following = self.token_ids[self.computed + 1 : self.computed + 1 + size]
            self._prompt_scores += score_tokens(logits[: len(following)], following, job.prompt_alternatives)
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
    """Sequences join and leave between passes. Prompts are prefilled in chunks, so a long one stalls no other."""

    def __init__(self, runner: ModelRunner, max_sequences: int, max_prompt_tokens: int) -> None:
        self._runner = runner
        self._max_sequences = max_sequences
        self._max_prompt_tokens = max_prompt_tokens
        self._waiting: list[ScheduledSequence] = []
        self._active: list[ScheduledSequence] = []

    def __len__(self) -> int:
        return len(self._waiting) + len(self._active)

    @property
    def active(self) -> int:
        return len(self._active)

    def add(self, seq: ScheduledSequence) -> None:
        self._waiting.append(seq)

    def step(self) -> list[tuple[ScheduledSequence, Step | BatonError]]:
        self._admit()
        plan = self._plan()
        if not plan:
            return []
        results: list[tuple[ScheduledSequence, Step | BatonError]] = []
        for (seq, size), logits in zip(plan, self._runner.forward([s.chunk(n) for s, n in plan]), strict=True):
            try:
                result: Step | BatonError | None = seq.advance(size, logits)
            except BatonError as error:
                result = error
            except Exception:
                logger.exception("Sampling failed.")
                result = BatonError("The engine failed while generating the reply.")
            if size > 1 and seq.pending <= 1 and self._waiting:
                self._remember(seq)
            if result is not None:
                results.append((seq, result))
                if isinstance(result, BatonError) or result.finish:
                    self._release(seq)
        return results

    def _admit(self) -> None:
        for seq in [seq for seq in self._active if seq.abandoned]:
            self._release(seq)
        waiting = sorted((seq for seq in self._waiting if not seq.abandoned), key=lambda s: s.job.decoding.priority)
        self._waiting = []
        for seq in waiting:
            if len(self._active) == self._max_sequences or self._awaits_same_prompt(seq):
                self._waiting.append(seq)
                continue
            # The last token is never taken from the cache, because its logits are needed. A prompt that is scored needs
            # the logits of every token.
            reusable = [] if seq.job.score_prompt else seq.cache_ids[:-1]
            seq.state, seq.cached = self._runner.begin(seq.job.decoding.cache_salt, reusable)
            seq.computed = seq.cached
            self._active.append(seq)

    def _awaits_same_prompt(self, seq: ScheduledSequence) -> bool:
        """Whether another sequence is prefilling the same long prompt, which this one can then get from the cache."""
        sequence, salt = seq.job.sequence, seq.job.decoding.cache_salt
        return sequence.prompt_length > self._max_prompt_tokens and any(
            other.pending > 1
            and other.job.sequence.packed_prompt == sequence.packed_prompt
            and other.job.decoding.cache_salt == salt
            and other.job.images == seq.job.images
            for other in self._active
        )

    def _plan(self) -> list[tuple[ScheduledSequence, int]]:
        """Plan a pass: one token of each decoding sequence, and a budget of prompt tokens, shortest remainder first."""
        plan = [(seq, 1) for seq in self._active if seq.pending == 1]
        budget = self._max_prompt_tokens
        for seq in sorted(self._active, key=lambda seq: (seq.job.decoding.priority, seq.pending)):
            if seq.pending > 1 and budget:
                # A token costs more the later it stands, because of attention, and a long pass delays every
                # cancellation.
                cost = 1 + seq.computed // _TOKENS_PER_COST
                size = min(seq.pending, max(1, budget // cost))
                plan.append((seq, size))
                budget = max(0, budget - size * cost)
        return plan

    def _release(self, seq: ScheduledSequence) -> None:
        self._active.remove(seq)
        self._remember(seq)
        seq.state = None

    def _remember(self, seq: ScheduledSequence) -> None:
        self._runner.remember(seq.job.decoding.cache_salt, seq.cache_ids, seq.state)
