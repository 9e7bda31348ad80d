"""Finds stop strings in text that arrives in pieces."""


class StopStrings:
    """Holds back text that may be the start of a stop string. The result does not depend on how the text is split."""

    def __init__(self, stops: list[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""
        self.found: str | None = None

    def feed(self, text: str, may_stop: bool = True) -> str:
        """The text that can be released. Once `found` is set, the reply is over."""
        seen = len(self._held)
        text = self._held + text
        if may_stop:
            starts = ((text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops)
            # The stop string that is complete first wins, and of two such the longer.
            if matches := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]:
                end, start, self.found = min(matches)
                self._held = ""
                return text[: end if self._include_stop else start]
        cut = min(_open_start(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _open_start(text: str, stop: str) -> int:
    """The index of the longest suffix of `text` that is a prefix of `stop`, or the length of `text` if none is."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
