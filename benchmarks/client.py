"""A streaming client for a server on this machine, light enough to share its cores."""

import asyncio
import json
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

_DELTA = re.compile(rb'"(?:content|reasoning|reasoning_content|arguments|name|delta|text|partial_json)": ?"[^"]')
_LAST_EVENTS = (b"data: [DONE]", b"event: message_stop")
_RESPONSES = "/v1/responses"


@dataclass(frozen=True)
class Reply:
    first_token_s: float | None
    """Until the first delta that is not empty."""
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    """On Chat, these three are 0 unless the request asked for the usage."""
    has_call: bool
    id: str = ""
    """Only on Responses."""
    held_ms: int = 0
    """Only from Baton, if the request asked for `return_timings`."""


def _count(name: bytes, body: bytes | bytearray) -> int:
    found = re.match(rb'"\w+": ?(\d+)', body[start : start + 60]) if (start := body.rfind(b'"%b"' % name)) > 0 else None
    return int(found[1]) if found else 0


def _without_chunks(body: bytearray) -> bytes:
    """HAProxy cuts a long event anywhere, even inside a number."""
    pieces, place = [], 0
    while size := int(body[place : (start := body.index(b"\r\n", place) + 2)], 16):
        pieces.append(body[start : start + size])
        place = start + size + 2
    return b"".join(pieces)


def _usage(path: str, body: bytes | bytearray) -> tuple[int, int, int]:
    """The tokens of the prompt, those of them that were cached, and those of the output."""
    if path == _RESPONSES:
        return _count(b"input_tokens", body), _count(b"cached_tokens", body), _count(b"output_tokens", body)
    end = body[-2000:]
    if path == "/v1/messages":
        cached = _count(b"cache_read_input_tokens", end)
        return _count(b"input_tokens", end) + cached, cached, _count(b"output_tokens", end)
    return _count(b"prompt_tokens", end), _count(b"cached_tokens", end), _count(b"completion_tokens", end)


class Client:
    """One user's connection."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._connection: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._connection:
            self._connection[1].close()
            self._connection = None

    async def stream(self, path: str, request: dict[str, Any]) -> Reply:
        return await self.send(path, json.dumps(request | {"stream": True}).encode())

    async def send(self, path: str, data: bytes, on_deltas: Callable[[int], None] | None = None) -> Reply:
        """`data` is a body that asks for a stream. `on_deltas` is told how many deltas each read brought, if any."""
        if self._connection and self._connection[0].at_eof():  # The server has ended an idle connection.
            self.__exit__()
        self._connection = reader, writer = self._connection or await asyncio.open_connection("127.0.0.1", self._port)
        headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
        started, first_token_s = time.perf_counter(), None
        writer.write(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + data)
        head = await reader.readuntil(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"The server answered {head.decode()}{(await reader.read(1000)).decode()}")
        body = bytearray()
        while not body.endswith(b"\r\n0\r\n\r\n"):
            if not (data := await reader.read(1 << 16)):
                raise RuntimeError("The stream was cut.")
            body += data
            if first_token_s is None and _DELTA.search(body, max(len(body) - len(data) - 32, 0)):
                first_token_s = time.perf_counter() - started
            if on_deltas and (deltas := len(_DELTA.findall(data))):
                on_deltas(deltas)
        seconds = time.perf_counter() - started
        events = _without_chunks(body) if path == _RESPONSES else body
        if error := re.search(rb'"error": ?\{.{0,300}', events):
            raise RuntimeError(f"The stream failed: {bytes(error[0])!r}")
        if not any(event in events[-200:] for event in _LAST_EVENTS):
            raise RuntimeError(f"The stream has no end: {bytes(events[-300:])!r}")
        if b"connection: close" in head.lower():  # As HAProxy does when it reloads.
            self.__exit__()
        has_call = b'"arguments"' in events or b"partial_json" in events
        named = re.search(rb'"id": ?"(resp_\w+)"', events) if path == _RESPONSES else None
        name, held_ms = named[1].decode() if named else "", _count(b"held", events[-2000:])
        return Reply(first_token_s, seconds, *_usage(path, events), has_call, name, held_ms)
