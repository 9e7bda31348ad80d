"""Enforces a grammar on a sequence in this process, with xgrammar's token masks."""

import torch
import xgrammar

from deployments.contracts.errors import InvalidRequest
from deployments.generate.engines.base import Job
from deployments.generate.stop_tokens import end_token_ids
from deployments.model.loading import Model

_CACHE_BYTES = 256 * 2**20


class Matcher:
    def __init__(self, matcher: xgrammar.GrammarMatcher, size: int) -> None:
        self._matcher = matcher
        self._size = size
        self._mask = xgrammar.allocate_token_bitmask(1, size)

    def restricted(self, logits: torch.Tensor) -> torch.Tensor:
        """A copy of the logits in which the tokens that the grammar forbids are impossible."""
        logits = logits.clone()
        # With `ignore_eos` a sequence goes on after its grammar has ended.
        if not self._matcher.is_terminated() and self._matcher.fill_next_token_bitmask(self._mask):
            xgrammar.apply_token_bitmask_inplace(logits, self._mask)
        return logits

    def allowed_ids(self) -> list[int]:
        found: list[int] = self.restricted(torch.zeros(self._size)).isfinite().nonzero().flatten().tolist()
        return found

    def try_accept(self, token_id: int) -> bool:
        """Advance past the token if the grammar allows it, and return whether it does."""
        return bool(self._matcher.is_terminated() or self._matcher.accept_token(token_id))

    def accept(self, token_id: int) -> None:
        if not self.try_accept(token_id):
            raise InvalidRequest(f"The token {token_id} does not fit the reply's grammar.")


class MatcherFactory:
    """Compiles grammars for one model's vocabulary, and caches them."""

    def __init__(self, model: Model) -> None:
        self._size = model.vocabulary_size
        self._end_ids = end_token_ids(model)
        info = xgrammar.TokenizerInfo(model.vocabulary(), vocab_size=self._size, stop_token_ids=self._end_ids or None)
        self._compiler = xgrammar.GrammarCompiler(info, max_threads=1, cache_limit_bytes=_CACHE_BYTES)

    def matcher(self, grammar: str, job: Job) -> Matcher:
        """Return a matcher that has accepted the job's generated tokens. This is slow, so call it in a thread."""
        try:
            compiled = self._compiler.compile_structural_tag(grammar)
        except Exception as error:  # It raises several unrelated classes.
            raise InvalidRequest(f"The reply's grammar cannot be compiled: {str(error)[:300]}") from None
        stop_ids = sorted({*job.stop_token_ids, *self._end_ids})
        matcher = Matcher(xgrammar.GrammarMatcher(compiled, override_stop_tokens=stop_ids or None), self._size)
        for token_id in job.sequence.generated_ids:
            matcher.accept(token_id)
        return matcher
