"""Splits long text for tiktoken, which can overflow its stack on a long run of one kind of character."""

import re
from collections.abc import Iterator

from deployments.runtime.deadline import check_deadline

# Kimi's own tokenizer cuts at these lengths, so its ids depend on them.
_MAX_CHUNK = 400_000
_MAX_RUN = 25_000
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{_MAX_RUN + 1},}}|(?<!\S)\S{{{_MAX_RUN + 1},}}")
_WINDOW = _MAX_RUN // 2
_FULL_WINDOW = re.compile(rf"\s{{{_WINDOW}}}|\S{{{_WINDOW}}}")


def _long_runs(text: str) -> Iterator[re.Match[str]]:
    """Find the runs of whitespace, or of other characters, that are too long.

    The search reads every character. But every such run covers a whole window, so most texts are ruled out by testing a
    few characters at the start of each window.
    """
    if any(_FULL_WINDOW.match(text, start) for start in range(0, len(text), _WINDOW)):
        yield from _LONG_RUN.finditer(text)


def split_for_tiktoken(text: str) -> Iterator[str]:
    if len(text) <= _MAX_RUN:
        yield text
        return
    for offset in range(0, len(text), _MAX_CHUNK):
        part = text[offset : offset + _MAX_CHUNK]
        start = 0
        for run in _long_runs(part):
            for cut in range(run.start() + _MAX_RUN, run.end(), _MAX_RUN):
                check_deadline()
                yield part[start:cut]
                start = cut
        check_deadline()
        yield part[start:]
