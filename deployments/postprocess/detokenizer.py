"""Incremental detokenization."""

from encodings.utf_8 import IncrementalDecoder

from deployments.contracts.events import Candidate, TokenLogprob
from deployments.contracts.steps import Score
from deployments.model.tokenizer import Tokenizer


class Detokenizer:
    """Decodes one token at a time. It buffers an incomplete UTF-8 character, and turns invalid bytes into U+FFFD."""

    def __init__(self, tokenizer: Tokenizer, skipped: frozenset[int] = frozenset()) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._skipped = skipped
        self._utf8 = IncrementalDecoder(errors="replace")
        self._length = 0

    def feed(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        data = self._token_bytes(token_id)
        text = data.decode() if data.isascii() and not self._utf8.buffer else self._utf8.decode(data)
        self._length += len(text)
        return text

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)

    def describe(self, token_id: int, score: Score | None) -> TokenLogprob:
        """The log-probabilities of the token that is fed next."""
        token = Candidate(token_id, self._token_bytes(token_id), score.logprob if score else None)
        top = [Candidate(other, self._token_bytes(other), logprob) for other, logprob in score.top] if score else []
        return TokenLogprob(token, top, self._length)
