"""Samples one sequence's next token. Each setting has the same meaning as in vLLM."""

import random
from collections import Counter

import torch

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.steps import LOWEST_LOGPROB, Score
from deployments.generate.engines.base import Job
from deployments.generate.grammar.matcher import Matcher

_GREEDY_BELOW = 1e-5


def score_tokens(logits: torch.Tensor, token_ids: list[int], alternatives: int) -> list[Score]:
    """The model's own log-probabilities, before temperature, bias and penalties. One row for each token."""
    logprobs = logits.log_softmax(-1).clamp(min=LOWEST_LOGPROB)
    actual = logprobs[range(len(token_ids)), token_ids].tolist()
    top = logprobs.topk(alternatives)
    rows = zip(actual, top.indices.tolist(), top.values.tolist(), strict=True)
    return [Score(logprob, list(zip(others, values, strict=True))) for logprob, others, values in rows]


class Sampler:
    def __init__(self, job: Job, matcher: Matcher | None = None) -> None:
        self._job = job
        self._matcher = matcher
        self._counts = Counter(job.sequence.generated_ids)
        self._drawn = list(job.sequence.generated_ids)
        self._seen = set(job.sequence.generated_ids)
        if job.sampling.repetition_penalty != 1:  # Only this penalty counts the prompt's tokens.
            self._seen.update(job.sequence.prompt_ids)
        self._seed = random.getrandbits(63) if job.sequence.seed is None else job.sequence.seed

    def draw(self, logits: torch.Tensor) -> int:
        logits = self._matcher.restricted(logits) if self._matcher else logits
        logits = self._penalised(self._restricted(logits.double()))
        if logits.max() == -torch.inf:
            raise InvalidRequest(
                "The grammar, `allowed_token_ids`, `bad_words` and `min_tokens` leave no token to draw."
            )
        token_id = int(logits.argmax()) if self._job.sampling.temperature < _GREEDY_BELOW else self._sample(logits)
        if self._matcher:
            self._matcher.accept(token_id)
        self._counts[token_id] += 1
        self._seen.add(token_id)
        self._drawn.append(token_id)
        return token_id

    def _restricted(self, logits: torch.Tensor) -> torch.Tensor:
        decoding = self._job.decoding
        if (allowed := decoding.allowed_token_ids) is not None:
            kept = logits[allowed]
            logits.fill_(-torch.inf)[allowed] = kept
        if bias := decoding.logit_bias:
            logits[list(bias)] += torch.tensor(list(bias.values()))
        for *start, last in decoding.bad_token_ids or ():
            if not start or self._drawn[-len(start) :] == start:
                logits[last] = -torch.inf
        if self._counts.total() < decoding.min_tokens:
            logits[[token for token in self._job.stop_token_ids if token < len(logits)]] = -torch.inf
        return logits

    def _penalised(self, logits: torch.Tensor) -> torch.Tensor:
        sampling = self._job.sampling
        if (penalty := sampling.repetition_penalty) != 1:
            seen = torch.tensor(list(self._seen))
            logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if self._counts and (sampling.frequency_penalty or sampling.presence_penalty):
            counts = torch.tensor(list(self._counts.values()))
            logits[list(self._counts)] -= sampling.frequency_penalty * counts + sampling.presence_penalty
        return logits

    def _sample(self, logits: torch.Tensor) -> int:
        sampling = self._job.sampling
        weights = (logits / sampling.temperature).nan_to_num().softmax(-1)
        if sampling.min_p:
            weights[weights < sampling.min_p * weights.max()] = 0
        token_ids = None
        if 0 < sampling.top_k < len(weights):
            weights, token_ids = weights.topk(sampling.top_k)
        elif sampling.top_p < 1:
            weights, token_ids = weights.sort(descending=True)
        cumulative = weights.cumsum(0)
        if sampling.top_p < 1:
            cumulative = cumulative[: int(torch.searchsorted(cumulative, sampling.top_p * cumulative[-1])) + 1]
        # The random number depends only on the seed and the position, so neither batching nor resuming changes it.
        chance = random.Random(f"{self._seed}:{self._counts.total()}").random()
        index = int(torch.searchsorted(cumulative, chance * cumulative[-1], right=True))
        return index if token_ids is None else int(token_ids[index])
