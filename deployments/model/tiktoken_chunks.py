"""Splits long text for tiktoken, which can overflow its stack on a long run of one kind of character."""

import re
from collections.abc import Iterable, Iterator

from deployments.model.tokenizer import Tokenizer
from deployments.runtime.deadline import check_deadline

# Kimi's own tokenizer cuts at these lengths, so its ids depend on them.
_MAX_CHUNK = 400_000
_MAX_RUN = 25_000
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{_MAX_RUN + 1},}}|(?<!\S)\S{{{_MAX_RUN + 1},}}")
_WINDOW = _MAX_RUN // 2
_FULL_WINDOW = re.compile(rf"\s{{{_WINDOW}}}|\S{{{_WINDOW}}}")
_SPACE = re.compile(r"\s")


def _long_runs(text: str) -> Iterator[re.Match[str]]:
    """Find the runs of whitespace, or of other characters, that are too long.

    The search reads every character. But every such run covers a whole window, so most texts are ruled out by testing a
    few characters at the start of each window.
    """
    if any(_FULL_WINDOW.match(text, start) for start in range(0, len(text), _WINDOW)):
        yield from _LONG_RUN.finditer(text)


def split_for_tiktoken(text: str, offset: int = 0) -> Iterator[str]:
    """`offset` is the place of this text in a longer one. No long run may cross it."""
    offset %= _MAX_CHUNK
    if len(text) <= min(_MAX_RUN, _MAX_CHUNK - offset):
        yield text
        return
    for first in range(-offset, len(text), _MAX_CHUNK):
        part = text[max(first, 0) : first + _MAX_CHUNK]
        start = 0
        for run in _long_runs(part):
            for cut in range(run.start() + _MAX_RUN, run.end(), _MAX_RUN):
                check_deadline()
                yield part[start:cut]
                start = cut
        check_deadline()
        yield part[start:]


class ChunkedTokenizer(Tokenizer):
    """The base of the tokenizers that cut a text with `split_for_tiktoken`."""

    restart_context = _WINDOW

    def chunks(self, text: str, offset: int = 0) -> Iterable[str]:
        return split_for_tiktoken(text, offset)

    def can_restart(self, text: str, position: int) -> bool:
        """It can if there is whitespace near on both sides, so that the run across the position is not cut."""
        ends_soon = position + _WINDOW >= len(text) or _SPACE.search(text, position, position + _WINDOW)
        return bool(ends_soon and _SPACE.search(text, max(position - _WINDOW, 0), position))
