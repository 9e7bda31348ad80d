"""The form in which format 2 stores a response's body, events and plan: without what is stored elsewhere.

Each of them repeats the request's tools and instructions, and the body also the turn's output. A control byte stands in
for each. Encoded JSON never holds one, so unpacking gives back exactly the original bytes.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Raw, json

_ECHOED = {"tools": b"\1", "instructions": b"\2"}
_OUTPUT = b"\3"
_MAX_UNSHARED_BYTES = 512
_PLAIN_EVENTS = b"event: "


@dataclass(frozen=True)
class Packer:
    echoed: Sequence[bytes] = ()
    """The JSON of the tools and of the instructions. Empty if they are too short to be worth sharing."""

    @classmethod
    def of(cls, response: dict[str, Any]) -> "Packer":
        echoed = [json.encode(response[name]) for name in _ECHOED]
        return cls(echoed if sum(map(len, echoed)) > _MAX_UNSHARED_BYTES else ())

    def body(self, response: dict[str, Any], *, has_ended: bool) -> bytes:
        left_out = (_ECHOED if self.echoed else {}) | ({"output": _OUTPUT} if has_ended else {})
        return json.encode(response | {name: Raw(mark) for name, mark in left_out.items()})

    def pack(self, data: bytes) -> bytes:
        for text, mark in zip(self.echoed, _ECHOED.values(), strict=False):
            data = data.replace(text, mark)
        return data

    def unpack(self, data: bytes, output: bytes | None = None) -> bytes:
        for text, mark in zip(self.echoed, _ECHOED.values(), strict=False):
            data = data.replace(mark, text)
        return data if output is None else data.replace(_OUTPUT, output)

    def events(self, frames: bytes) -> bytes:
        """Events are also compressed, because each repeats most of the one before."""
        return frames and zlib.compress(self.pack(frames), 1)


def decompressed(events: bytes) -> bytes:
    """Returns stored events of either format, which may still need unpacking."""
    return events if events.startswith(_PLAIN_EVENTS) else zlib.decompress(events)


def lacks_echo(data: bytes) -> bool:
    return any(mark in data for mark in _ECHOED.values())
