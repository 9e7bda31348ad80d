"""The parser's input: text and control tokens that arrive in pieces.

The parser is written as generators that yield when they need more input. Each method here waits until its answer can no
longer change, so nothing built on them depends on how the input was split.
"""

import re
from collections.abc import Callable, Collection, Generator
from functools import lru_cache
from typing import TypeVar

from deployments.families.base import Family

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Write = Callable[[str], None]

# A control token stands in the buffer as its spelling between two lone surrogates, which no decoded text holds.
_OPEN, _CLOSE = "\udbfd", "\udbfc"
_UNWRAP = {ord(_OPEN): None, ord(_CLOSE): None}
_SPACE = re.compile(r"[ \t\r\n]*")


def ignore(_: str) -> None:
    pass


class Markers:
    """Spellings to look for in text. Control tokens are always found as well."""

    def __init__(self, spellings: frozenset[str]) -> None:
        self.first = re.compile("[" + re.escape("".join({_OPEN, *(text[0] for text in spellings)})) + "]")
        self.whole = re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")
        self.beginnings = {text[:end] for text in spellings for end in range(1, len(text))}
        self.longest = max(map(len, spellings), default=0)


_markers = lru_cache(4096)(Markers)  # A closing tag may repeat a key, which the model chooses.


class Reader:
    def __init__(self, family: Family, tokens: Collection[str] | None) -> None:
        """`tokens` are the spellings that arrive as control tokens. With None, the family's are found by spelling."""
        self._tokens = tokens or ()
        self._spelled = family.markers if tokens is None else tuple(c for c in family.closers if c not in tokens)
        # When markers are found by spelling, an end token ends the input. One that also closes a call, as Harmony's
        # does, ends only its message.
        self._ends = set(family.end_tokens) - set(family.calls.closing) if tokens is None else set()
        self._past: list[str] = []
        self._base = 0
        self._text = ""
        self._at = 0
        self._found_end = 0
        self._waiting: tuple[Markers, Write] | None = None
        self.ended = False
        self.was_truncated = False
        """Whether the token limit ended the input."""

    def pass_on(self, text: str) -> bool:
        """A fast path for most tokens. If `until` is waiting and the text cannot begin a marker, write it directly.

        Return False if the text has to go through `feed` instead.
        """
        if self._waiting is None or self.ended or self._waiting[0].first.search(text):
            return False
        self._past.append(self._text)
        self._base += self._at
        self._text, self._at = text, len(text)
        self._waiting[1](text)
        return True

    def feed(self, text: str) -> None:
        if not self.ended:
            self._past.append(self._text[: self._at])
            self._base += self._at
            self._text, self._at = self._text[self._at :] + text, 0

    def feed_token(self, spelling: str) -> None:
        self.feed(_OPEN + spelling + _CLOSE)

    def end(self, was_truncated: bool) -> None:
        if not self.ended:
            self.ended, self.was_truncated = True, was_truncated

    def markers(self, *spellings: str) -> Markers:
        """Markers to find by token or by spelling. Inside a call, a grammar lets the model spell one in ordinary
        tokens.
        """
        return _markers(frozenset((*spellings, *self._spelled)))

    def markers_by_id(self, *spellings: str) -> Markers:
        """Markers to find in free text. There, a marker that has a token of its own counts only as that token."""
        return self.markers(*(spelling for spelling in spellings if spelling not in self._tokens))

    @staticmethod
    def literally(*spellings: str) -> Markers:
        """Exactly these spellings, without the family's markers, as is needed inside a JSON string."""
        return _markers(frozenset(spellings))

    @property
    def position(self) -> int:
        return self._base + self._at

    @property
    def is_exhausted(self) -> bool:
        return self.ended and self._at == len(self._text)

    def rewind(self, position: int) -> None:
        pieces = [self._text]
        while self._base > position:
            pieces.append(self._past.pop())
            self._base -= len(pieces[-1])
        self._text, self._at = "".join(reversed(pieces)), position - self._base

    def since(self, position: int) -> str:
        """Return all that was consumed after a position, with control tokens spelled out."""
        now = self.position
        self.rewind(position)
        start, self._at = self._at, now - self._base
        return self._text[start : self._at].translate(_UNWRAP)

    def until(self, markers: Markers, write: Write) -> Reading[str | None]:
        """Pass text to `write` up to a marker or control token, which is returned but not consumed. None at the end."""
        while True:
            text, start = self._text, self._at
            stop, found = start, None
            while (candidate := markers.first.search(text, stop)) is not None:
                stop = candidate.start()
                if (found := self._match(markers, stop)) != "":
                    break
                stop += 1
            else:
                stop, found = len(text), None
            self._at = stop
            if stop > start:
                write(text[start:stop])
            if found or self.ended:
                return found
            self._waiting = (markers, write) if stop == len(text) else None
            try:
                yield
            finally:  # Also for an abandoned reply, where `write` would keep this reader in a reference cycle.
                self._waiting = None

    def at(self, markers: Markers) -> Reading[str | None]:
        """The marker or control token that comes next, if one does. It is not consumed."""
        while (found := self._match(markers, self._at) if self._at < len(self._text) else None) is None:
            if self.ended:
                return None
            yield
        return found or None

    def skip(self) -> None:
        """Consume what `until` or `at` has just found."""
        self._at = self._found_end

    def take(self, *spellings: str) -> Reading[str | None]:
        """Consume one of these, as text or token, if it comes next."""
        found = yield from self.at(self.markers(*spellings))
        if found not in spellings:
            return None
        self.skip()
        return found

    def space(self) -> Reading[None]:
        while True:
            match = _SPACE.match(self._text, self._at)
            self._at = match.end() if match else self._at
            if self._at < len(self._text) or self.ended:
                return
            yield

    def _match(self, markers: Markers, at: int) -> str | None:
        """The marker at this place, "" if there is none, or None if that is not known yet or the input ends here."""
        text = self._text
        if text[at] == _OPEN:
            self._found_end = text.index(_CLOSE, at) + 1
            return text[at + 1 : self._found_end - 1]
        if not self.ended and len(text) - at < markers.longest and text[at:] in markers.beginnings:
            return None
        if (match := markers.whole.match(text, at)) is None:
            return ""
        if match[0] in self._ends:
            self._text, self.ended, self.was_truncated = text[:at], True, False
            return None
        self._found_end = match.end()
        return match[0]
