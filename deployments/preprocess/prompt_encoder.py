"""Tokenizes a rendered prompt. For a conversation's next turn, it keeps the ids of the text that has not changed."""

import re
from array import array
from bisect import bisect_right
from itertools import accumulate, compress, count
from operator import itemgetter, ne
from sys import getsizeof
from typing import NamedTuple

from msgspec import Struct

from deployments.model.tokenizer import Tokenizer
from deployments.preprocess.guard import GUARD
from deployments.preprocess.token_cache import CachedEncoder
from deployments.preprocess.trie_regex import trie_pattern
from deployments.runtime.deadline import check_deadline

_RESTART_SPACING = 2000
"""The fewest characters between two restart points."""
_RESTART_BYTES = 170


class _Restart(NamedTuple):
    """A control token at which tokenizing can begin anew, and still give the ids of the whole text."""

    position: int
    token_count: int
    offset: int
    """For `Tokenizer.chunks`: how many characters of ordinary text lead up to it."""


class Encoded(Struct):
    parts: list[str]
    token_ids: "array[int]"
    restarts: list[_Restart]
    kept_tokens: int
    """How many leading ids were taken over from the last turn."""

    def size(self) -> int:
        text = getsizeof(self.parts) + sum(map(str.__sizeof__, self.parts))
        return text + getsizeof(self.token_ids) + _RESTART_BYTES * len(self.restarts)


class PromptEncoder:
    """Its input is guarded text. A guarded spelling of a control token is encoded as ordinary text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._encoder = CachedEncoder(tokenizer)
        self._added = re.compile(f"({trie_pattern(tokenizer.added)})")

    def added_tokens_in(self, text: str) -> list[str]:
        return self._added.findall(text)

    def encode(self, text: str) -> "array[int]":
        return self._encode(self._runs(text), 0)

    def extend(self, parts: list[str], last: Encoded | None) -> Encoded:
        """Encode the text that the parts form, from the last restart point up to which it is the same as in `last`."""
        restarts, text, start = (last and self._changed_end(parts, last)) or ([_Restart(0, 0, 0)], "".join(parts), 0)
        position, kept_tokens, offset = restarts[-1]
        token_ids = last.token_ids[:kept_tokens] if last else array("i")
        end = start
        while boundary := self._encoder.boundary.search(text, end + _RESTART_SPACING):
            check_deadline()
            if not self._tokenizer.can_restart(text, end := boundary.start()):
                continue
            runs = self._runs(text[start:end])
            next_offset = len(runs[-1]) + (offset if len(runs) == 1 else 0)
            if self._stays_whole(boundary[0], next_offset):
                token_ids += self._encode(runs, offset)
                position, start, offset = position + end - start, end, next_offset
                restarts.append(_Restart(position, len(token_ids), offset))
        token_ids += self._encode(self._runs(text[start:]), offset)
        return Encoded(parts, token_ids, restarts, kept_tokens)

    def _changed_end(self, parts: list[str], last: Encoded) -> tuple[list[_Restart], str, int] | None:
        """The restart points that still hold, a piece of the text that runs to its end, and the last point in that."""
        same_parts = next(compress(count(), map(ne, parts, last.parts)), min(len(parts), len(last.parts)))
        starts = [0, *accumulate(map(len, parts[:same_parts]))]
        restarts = last.restarts[: bisect_right(last.restarts, starts[-1], key=itemgetter(0))]
        position, _, offset = restarts[-1]
        first = bisect_right(starts, max(position - self._tokenizer.restart_context, 0)) - 1
        text, start = "".join(parts[first:]), position - starts[first]
        boundary = self._encoder.boundary.match(text, start)
        if boundary and self._tokenizer.can_restart(text, start) and self._stays_whole(boundary[0], offset):
            return restarts, text, start
        return None

    def _stays_whole(self, token: str, offset: int) -> bool:
        return list(self._tokenizer.chunks(token, offset)) == [token]

    def _runs(self, text: str) -> list[str]:
        """Split a text, without its guards, into runs that are ordinary and literal in turn. Both ends are ordinary."""
        if GUARD not in text:
            return [text]
        runs: list[str] = []
        # Text without a guarded spelling is encoded in one piece, so that it gets the publisher's tokenization.
        ordinary: list[str] = []
        for piece in self._added.split(text):
            check_deadline()
            bare = piece.replace(GUARD, "")
            if len(bare) < len(piece) and self._added.search(bare):
                runs += ["".join(ordinary), bare]
                ordinary.clear()
            else:
                ordinary.append(bare)
        return [*runs, "".join(ordinary)]

    def _encode(self, runs: list[str], offset: int) -> "array[int]":
        token_ids = self._encoder.encode(runs[0], offset)
        for literal, ordinary in zip(runs[1::2], runs[2::2], strict=True):
            token_ids += self._encoder.encode_literal(literal)
            token_ids += self._encoder.encode(ordinary)
        return token_ids
