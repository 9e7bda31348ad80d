"""Reads the values that a model writes without escapes, and that may therefore hold any marker."""

from deployments.families.calls import Calls
from deployments.postprocess.parser.reader import Reader, Reading, Write


def raw_until(reader: Reader, ends: tuple[str, ...], write: Write) -> Reading[str | None]:
    """Pass raw text to `write` up to one of `ends`. Any other marker is written as its spelling."""
    markers = reader.markers(*ends)
    while (found := (yield from reader.until(markers, write))) is not None and found not in ends:
        reader.skip()
        write(found)
    return found


def stands_at_call_end(reader: Reader, syntax: Calls) -> Reading[bool]:
    """Whether the closer that was just found is followed by what follows a call. Nothing is consumed."""
    start = reader.position
    reader.skip()
    yield from reader.space()
    following = (*syntax.closers[1:], *syntax.openers, *syntax.spellings(syntax.trigger or ""))
    is_end = not reader.was_truncated if reader.is_exhausted else bool((yield from reader.take(*following)))
    reader.rewind(start)
    return is_end
