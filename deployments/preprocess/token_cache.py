"""Caches the token ids of the text between control tokens.

Conversations share system prompts and tools, and an edited history keeps most of its messages. With this cache, such
text is tokenized once, wherever in a prompt it stands.
"""

import re
from array import array
from collections.abc import Iterable
from hashlib import sha256
from sys import getsizeof

from deployments.contracts.token_ids import pack_ids
from deployments.model.tokenizer import Tokenizer
from deployments.preprocess.trie_regex import trie_pattern
from deployments.runtime.deadline import check_deadline
from deployments.runtime.memory import Cache

_MIN_CACHED_LENGTH = 2000
"""For a text shorter than this, one call of the tokenizer is faster than several look-ups."""


def _boundary_tokens(tokenizer: Tokenizer) -> Iterable[str]:
    """The tokens before which a text can be split without changing its ids.

    The tokenizer finds each wherever it is spelled, because no other token can begin earlier and overlap it.
    """
    firsts = {spelling[0] for spelling in tokenizer.standalone}
    tails = {word[start:] for word in tokenizer.added for start in range(1, len(word)) if word[start] in firsts}
    tails |= tokenizer.added.keys() - tokenizer.standalone
    return (s for s in tokenizer.standalone if not any(s.startswith(tail) or tail.startswith(s) for tail in tails))


class CachedEncoder:
    """Gives the same ids as its tokenizer. It is thread-safe, and keeps only a hash of each text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.boundary = re.compile(trie_pattern(_boundary_tokens(tokenizer)))
        self._pieces: Cache[bytes, bytes] = Cache("tokens")

    def encode(self, text: str, offset: int = 0) -> "array[int]":
        """`offset` is the place of this text in a longer one, in which it must begin at a boundary."""
        if len(text) < _MIN_CACHED_LENGTH and not offset:
            return array("i", self._tokenizer.encode(text))
        token_ids = array("i")
        for part in self._tokenizer.chunks(text, offset):
            # Each piece begins with its boundary token, so that the tokenizer does not treat it as the start of a text.
            starts = [0, *(found.start() for found in self.boundary.finditer(part) if found.start())]
            for start, end in zip(starts, [*starts[1:], len(part)], strict=True):
                token_ids.frombytes(self._piece(part[start:end], is_literal=False))
        return token_ids

    def encode_literal(self, text: str) -> "array[int]":
        return array("i", self._piece(text, is_literal=True))

    def _piece(self, text: str, is_literal: bool) -> bytes:
        key = sha256(text.encode(errors="surrogatepass")).digest() + bytes([is_literal])
        if (packed := self._pieces.get(key)) is None:
            check_deadline()
            packed = pack_ids(self._tokenizer.encode_literal(text) if is_literal else self._tokenizer.encode(text))
            self._pieces.put(key, packed, getsizeof(packed))
        return packed
