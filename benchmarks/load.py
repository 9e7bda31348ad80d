"""Closed-loop streaming load on a server on this machine, light enough to share its cores."""

import asyncio
import json
import random
from dataclasses import dataclass, field
from typing import Any

WORDS = ["the", "of", "and", "harbour", "water", "boat", "tide", "wall", "small", "wait", "old", "near", "out", "in"]


@dataclass(frozen=True)
class Workload:
    users: int
    rounds: int
    tokens: int
    prompt_words: int = 400
    fields: dict[str, Any] = field(default_factory=dict)

    @property
    def requests(self) -> int:
        return self.users * self.rounds


async def _read_reply(reader: asyncio.StreamReader) -> bool:
    """Read one chunked reply to its end. True if the connection can be used again."""
    head = await reader.readuntil(b"\r\n\r\n")
    if not head.startswith(b"HTTP/1.1 200"):
        raise RuntimeError(f"The server answered {head.decode()}")
    body = bytearray()
    while not body.endswith(b"\r\n0\r\n\r\n"):
        if not (data := await reader.read(1 << 16)):
            raise RuntimeError("The stream was cut.")
        body += data
    if b'"error":{' in body or b"data: [DONE]" not in body:
        raise RuntimeError(f"The stream failed: {bytes(body[-300:])!r}")
    return b"connection: close" not in head.lower()


async def _user(port: int, path: str, workload: Workload, seed: int) -> None:
    chance = random.Random(seed)
    connection = None
    for _ in range(workload.rounds):
        connection = reader, writer = connection or await asyncio.open_connection("127.0.0.1", port)
        message = {"role": "user", "content": " ".join(chance.choices(WORDS, k=workload.prompt_words))}
        messages, limit = ("input", "max_output_tokens") if path == "/v1/responses" else ("messages", "max_tokens")
        request = {messages: [message], limit: workload.tokens, "stream": True, "ignore_eos": True, **workload.fields}
        body = json.dumps(request)
        writer.write(f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        if not await _read_reply(reader):  # HAProxy closes connections when it reloads.
            writer.close()
            connection = None
    if connection:
        connection[1].close()


async def apply_load(port: int, path: str, workload: Workload) -> None:
    async with asyncio.timeout(120):
        await asyncio.gather(*(_user(port, path, workload, seed) for seed in range(workload.users)))
