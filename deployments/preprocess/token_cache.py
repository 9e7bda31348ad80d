"""Caches the token ids of the text between control tokens.

An agent sends its whole history with every turn. With this cache, only the new messages are tokenized.
"""

import re
import sys
import threading
from array import array
from collections.abc import Iterable
from operator import itemgetter

from cachetools import LRUCache

from deployments.model.tokenizer import Tokenizer
from deployments.preprocess.trie_regex import trie_pattern
from deployments.runtime.deadline import check_deadline

MAX_BYTES = 128 * 2**20
_ENTRY_BYTES = 200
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
    """Gives the same ids as its tokenizer, from an LRU cache that is bounded in bytes. It is thread-safe."""

    def __init__(self, tokenizer: Tokenizer, max_bytes: int = MAX_BYTES) -> None:
        self._tokenizer = tokenizer
        self._boundary = re.compile(trie_pattern(_boundary_tokens(tokenizer)))
        self._pieces: LRUCache[tuple[str, bool], tuple[array[int], int]] = LRUCache(max_bytes, itemgetter(1))
        """The ids of each piece, with the bytes that the entry takes."""
        self._largest = max_bytes // 8
        self._lock = threading.Lock()

    def encode(self, text: str) -> list[int]:
        if len(text) < _MIN_CACHED_LENGTH:
            return self._tokenizer.encode(text)
        token_ids = array("i")
        for part in self._tokenizer.chunks(text):
            # Each piece begins with its boundary token, so that the tokenizer does not treat it as the start of a text.
            starts = [0, *(found.start() for found in self._boundary.finditer(part) if found.start())]
            for start, end in zip(starts, [*starts[1:], len(part)], strict=True):
                token_ids += self._piece(part[start:end], is_literal=False)
        return token_ids.tolist()

    def encode_literal(self, text: str) -> list[int]:
        return self._piece(text, is_literal=True).tolist()

    def _piece(self, text: str, is_literal: bool) -> "array[int]":
        key = text, is_literal
        with self._lock:
            try:
                return self._pieces[key][0]
            except KeyError:
                pass
        check_deadline()
        token_ids = array("i", self._tokenizer.encode_literal(text) if is_literal else self._tokenizer.encode(text))
        if (size := _size(text, token_ids)) <= self._largest:
            with self._lock:
                self._pieces[key] = token_ids, size
        return token_ids


def _size(text: str, token_ids: "array[int]") -> int:
    # Python may attach a UTF-8 copy to a string that is not ASCII, so this is an upper bound for both.
    return len(text) * (1 if text.isascii() else 8) + sys.getsizeof(token_ids) + _ENTRY_BYTES
