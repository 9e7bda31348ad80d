"""The replay engine's script: JSON Lines, each with `when` and either `output` or `token_ids`."""

from functools import lru_cache
from pathlib import Path

import msgspec

from deployments.contracts.errors import SettingsError
from deployments.contracts.json_text import read_json
from deployments.model.tokenizer import Tokenizer

_FIRST_IDS = 256


class _Line(msgspec.Struct):
    when: str
    output: str | None = None
    token_ids: list[int] | None = None

    def __post_init__(self) -> None:
        if (self.output is None) == (self.token_ids is None):
            raise ValueError("it needs either `output` or `token_ids`")
        if any(token_id < 0 for token_id in self.token_ids or ()):
            raise ValueError("a token id cannot be negative")


class Script:
    def __init__(self, path: str, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.find = lru_cache(maxsize=4)(self._find)
        """All the choices of a request ask for the same prompt."""
        self._lines: list[tuple[bytes, list[int]]] = []
        try:
            rows = Path(path).read_bytes().splitlines()
        except OSError as error:
            raise SettingsError(f"The replay script {path} cannot be read: {error.strerror}.") from None
        for number, row in enumerate(rows, start=1):
            if row.strip():
                try:
                    line = msgspec.convert(read_json(row), _Line)
                except ValueError as error:
                    raise SettingsError(f"Line {number} of the replay script {path} is wrong: {error}") from None
                self._lines.append((line.when.encode(), line.token_ids or tokenizer.encode(line.output or "")))

    def _find(self, packed_prompt: bytes) -> list[int] | None:
        """The output whose `when` begins latest in the prompt. Of two such, the longer `when` wins.

        The prompt is decoded from its end, in pieces that double, and only as far back as the first match.
        """
        unread, count, tail = memoryview(packed_prompt).cast("i"), _FIRST_IDS, b""
        while unread:
            tail = b"".join(map(self._tokenizer.token_bytes, unread[-count:])) + tail
            if matches := [(at, len(when), ids) for when, ids in self._lines if (at := tail.rfind(when)) >= 0]:
                return max(matches, key=lambda match: match[:2])[2]
            unread, count = unread[:-count], 2 * count
        return None
