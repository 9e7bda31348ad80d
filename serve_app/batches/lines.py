"""The lines of a batch's input file and of its results."""

import codecs
import uuid
import zlib
from json import dumps
from typing import Any

from msgspec import Raw, json

from deployments.contracts.json_text import read_json
from serve_app.store.batches import Line

MAX_LINES = 50_000
MAX_LINE_BYTES = 32 * 2**20
MAX_BRACKETS = 1_000_000
_PROMPT_FIELDS = ("model", "tools", "system", "instructions", "messages", "prompt", "input", "query")
_BLOCK_BYTES = 128
_MAX_BLOCKS = 500
"""Their hashes must fit into an index of PostgreSQL."""


def result(number: int, custom_id: Any, response: dict[str, Any] | None, error: tuple[str, str] | None) -> bytes:
    """A line of a result file. `error` is a code and a message."""
    shown = {"code": error[0], "message": f"Line {number}: {error[1]}", "line": number} if error else None
    fields = {"id": f"batch_req_{uuid.uuid4().hex}", "custom_id": custom_id, "response": response, "error": shown}
    return json.encode(fields) + b"\n"


def request_of(line: Line) -> tuple[str, bytes]:
    """The `custom_id` and the body of a line that has no answer."""
    custom_id, body = json.decode(line.data, type=tuple[str, Raw])
    return custom_id, bytes(body)


def _prefix(body: dict[str, Any]) -> bytes:
    """A hash for each block of what the prompt is made of, in the order in which templates put it."""
    text = json.encode([body.get(name) for name in _PROMPT_FIELDS])[: _BLOCK_BYTES * _MAX_BLOCKS]
    starts = range(0, len(text) - _BLOCK_BYTES + 1, _BLOCK_BYTES)
    return b"".join(zlib.crc32(text[start : start + _BLOCK_BYTES]).to_bytes(4) for start in starts)


class LineReader:
    """Splits a file into lines as its chunks come. A line that is wrong has its answer at once."""

    def __init__(self, endpoint: str) -> None:
        self.total = self.failed = 0
        self._endpoint = endpoint
        self._number = 0
        self._rest = bytearray()
        self._seen: set[str] = set()

    def feed(self, chunk: bytes | None) -> list[Line]:
        """None ends the file."""
        *ended, rest = (b"\n" if chunk is None else chunk).split(b"\n")
        lines = []
        for piece in ended:
            text, self._rest = bytes(self._rest) + piece if self._rest else piece, bytearray()
            self._number += 1
            if self.total <= MAX_LINES and text.removeprefix(codecs.BOM_UTF8).strip():
                lines.append(line := self._read(text))
                self.total, self.failed = self.total + 1, self.failed + bool(line.failed)
        self._rest += rest[: MAX_LINE_BYTES + 1 - len(self._rest)]
        return lines

    def _read(self, text: bytes) -> Line:
        given: Any = None
        try:
            if len(text) > MAX_LINE_BYTES or text.count(b"[") + text.count(b"{") > MAX_BRACKETS:
                raise ValueError(f"it has more than {MAX_LINE_BYTES // 2**20} MiB or {MAX_BRACKETS:,} brackets")
            self._check(given := read_json(text))
            # msgspec would write a NaN as null, which means that a field is not set.
            data = dumps([given["custom_id"], given["body"]], ensure_ascii=False, allow_nan=False).encode()
            return Line(self._number, _prefix(given["body"]), None, data)
        except (ValueError, RecursionError) as error:
            custom_id = found if isinstance(given, dict) and isinstance(found := given.get("custom_id"), str) else None
            problem = "invalid_request", f"The line cannot be read: {error}."
            return Line(self._number, b"", True, result(self._number, custom_id, None, problem))

    def _check(self, given: Any) -> None:
        if not isinstance(given, dict) or not isinstance(given.get("body"), dict):
            raise ValueError("it must be a JSON object with a `body` that is one too")
        if not isinstance(custom_id := given.get("custom_id"), str) or not 0 < len(custom_id) <= 512:
            raise ValueError("its `custom_id` must be a string of 1 to 512 characters")
        if (
            str(given.get("method") or "POST").upper() != "POST"
            or (given.get("url") or self._endpoint) != self._endpoint
        ):
            raise ValueError(f"it must be a POST to the batch's endpoint, {self._endpoint}")
        if custom_id in self._seen:
            raise ValueError("an earlier line has the same `custom_id`")
        self._seen.add(custom_id)
