"""Makes up logits without weights. They give endless plain words, at almost no cost."""

import re

import numpy as np
from vllm.config import ModelConfig
from vllm.tokenizers import cached_tokenizer_from_config

from simulated_gpu.sampler import Logits
from simulated_gpu.sequence import Sequence

DECISIVE_LEAD = 50
"""A lead in logits that leaves the other tokens no chance."""

# Words and whitespace, as byte-level and SentencePiece vocabularies spell them.
_WORD = re.compile("[Ġ▁][a-z]{3,}")
_BLANK = re.compile("[Ġ▁Ċĉč\\s]+")


class MadeUpModel:
    def __init__(self, config: ModelConfig) -> None:
        size = config.get_vocab_size()
        tokenizer = cached_tokenizer_from_config(config)
        pieces = {token: piece for piece, token in (tokenizer.get_vocab() if tokenizer else {}).items() if token < size}
        # Only whole words are used, since each gives exactly one streamed delta and is neither a marker nor a stop
        # token.
        words = sorted(token for token, piece in pieces.items() if _WORD.fullmatch(piece))
        self._words: list[int] = words[:1000] or list(range(size // 2, size))
        self._noise = np.random.default_rng(0).standard_normal(size, dtype=np.float32)
        # Avoid whitespace and favour closing characters, so that JSON under a grammar comes to an end.
        self._bias = np.zeros(size, dtype=np.float32)
        self._bias[[token for token, piece in pieces.items() if _BLANK.fullmatch(piece)]] = -20
        self._bias[[token for token, piece in pieces.items() if piece in ('"', "]", "}")]] = 10

    def certain_token(self, sequence: Sequence) -> int | None:
        """The next token if nothing in the request could change it, so that sampling can be skipped. Otherwise None."""
        return self._word(sequence.tokens, len(sequence.tokens)) if sequence.is_plain else None

    def next_logits(self, sequence: Sequence) -> Logits:
        return self._logits(
            sequence.tokens, len(sequence.tokens), 0 if sequence.sampling.structured_outputs else DECISIVE_LEAD
        )

    def prompt_logits(self, sequence: Sequence) -> list[Logits]:
        return [self._logits(sequence.tokens, position, DECISIVE_LEAD) for position in range(1, sequence.prompt_length)]

    def _word(self, tokens: list[int], position: int) -> int:
        return self._words[hash((tokens[position - 1], position)) % len(self._words)]

    def _logits(self, tokens: list[int], position: int, lead: int) -> Logits:
        word = self._word(tokens, position)
        logits = np.roll(self._noise, word) + self._bias
        logits[word] += lead
        return logits
