"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left


class StopStrings:
    """Holds back text that may be the start of a stop string. The result does not depend on how the text is split.

    Each character is looked at once as a possible end and once as a possible start, however much is held back.
    """

    def __init__(self, stops: list[str], include_stop: bool) -> None:
        self._stops = tuple(sorted(stops))
        self._include_stop = include_stop
        self._held = ""
        self.found: str | None = None

    def feed(self, text: str, may_stop: bool = True) -> str:
        """The text that can be released. Once `found` is set, the reply is over."""
        seen = len(self._held)
        text = self._held + text
        for end in range(seen + 1, len(text) + 1) if may_stop else ():
            if text.endswith(self._stops, 0, end):
                # The stop string that is complete first wins, and of two such the longer.
                self.found, self._held = max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len), ""
                return text[: end if self._include_stop else end - len(self.found)]
        cut = next((start for start in range(len(text)) if self._may_grow(text[start:])), len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _may_grow(self, text: str) -> bool:
        """Whether a longer stop string begins with the text."""
        place = bisect_left(self._stops, text + "\0")
        return place < len(self._stops) and self._stops[place].startswith(text)
