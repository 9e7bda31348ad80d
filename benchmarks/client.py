"""A streaming client for a server on this machine, light enough to share its cores."""

import asyncio
import json
import re
import time
from dataclasses import dataclass
from typing import Any, Self

_DELTA = re.compile(rb'"(?:content|reasoning|reasoning_content|arguments|name|delta|text|partial_json)": ?"[^"]')
_LAST_EVENTS = (b"data: [DONE]", b"event: message_stop")


@dataclass(frozen=True)
class Reply:
    first_token_s: float | None
    """Until the first delta that is not empty."""
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    """These three are 0 unless the request asked for Chat's usage."""
    has_call: bool


def _count(name: bytes, body: bytes | bytearray) -> int:
    found = re.findall(rb'"%b": ?(\d+)' % name, body[-2000:])
    return int(found[-1]) if found else 0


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
        if self._connection and self._connection[0].at_eof():  # The server has ended an idle connection.
            self.__exit__()
        self._connection = reader, writer = self._connection or await asyncio.open_connection("127.0.0.1", self._port)
        data = json.dumps(request | {"stream": True}).encode()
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
        seconds = time.perf_counter() - started
        if re.search(rb'"error": ?\{', body) or not any(event in body[-200:] for event in _LAST_EVENTS):
            raise RuntimeError(f"The stream failed: {bytes(body[-300:])!r}")
        if b"connection: close" in head.lower():  # As HAProxy does when it reloads.
            self.__exit__()
        counts = (_count(name, body) for name in (b"prompt_tokens", b"cached_tokens", b"completion_tokens"))
        return Reply(first_token_s, seconds, *counts, has_call=b'"arguments"' in body or b"partial_json" in body)
