"""Cutting long text for tiktoken, which can overflow its stack on a long run of one kind of character."""

import re
from collections.abc import Iterator

# Kimi's own tokenizer cuts at these lengths, so its ids depend on them.
_MAX_SLICE = 400_000
_MAX_RUN = 25_000
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{_MAX_RUN + 1},}}|(?<!\S)\S{{{_MAX_RUN + 1},}}")


def slices(text: str) -> Iterator[str]:
    if len(text) <= _MAX_RUN:
        yield text
        return
    for offset in range(0, len(text), _MAX_SLICE):
        part = text[offset : offset + _MAX_SLICE]
        start = 0
        for run in _LONG_RUN.finditer(part):
            for cut in range(run.start() + _MAX_RUN, run.end(), _MAX_RUN):
                yield part[start:cut]
                start = cut
        yield part[start:]
