"""One line of JSON for each request."""

import asyncio
import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import msgspec
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.contracts.errors import BatonError
from deployments.contracts.events import Batch, Finish
from deployments.contracts.prompt import Prompt

logger = logging.getLogger("ray.serve")

CLIENT_LEFT = 499


class Line(msgspec.Struct, kw_only=True, omit_defaults=True):
    id: str
    method: str
    path: str
    key: str = ""
    status: int = 0
    error: str = ""
    """Its class. Its message can quote the request."""
    model: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    first_token_ms: int | None = None
    ms: int | None = None
    prompt_ids: list[list[int]] = msgspec.field(default_factory=list)
    output_ids: list[list[int]] = msgspec.field(default_factory=list)


class Entry:
    """A request's line while it is being filled in."""

    def __init__(self, line: Line, with_ids: bool) -> None:
        self.line = line
        self._with_ids = with_ids
        self._started = time.monotonic()
        self._first_choice = 0

    def ms(self) -> int:
        return round((time.monotonic() - self._started) * 1000)

    def add_prompt(self, prompt: Prompt) -> None:
        self.line.model = prompt.model
        if self._with_ids:
            self._first_choice = len(self.line.prompt_ids)
            self.line.prompt_ids += [sequence.prompt_ids for sequence in prompt.sequences]
            self.line.output_ids += [[] for _ in prompt.sequences]
        self.line.prompt_tokens += sum(len(sequence.prompt_ids) for sequence in prompt.sequences)

    def add_batch(self, batch: Batch) -> None:
        line = self.line
        if line.first_token_ms is None:
            line.first_token_ms = self.ms()
        line.output_tokens += len(batch.token_ids)
        if batch.events and isinstance(finish := batch.events[-1], Finish):
            line.cached_tokens += finish.usage.cached_tokens
        if self._with_ids:
            line.output_ids[self._first_choice + batch.choice] += batch.token_ids


current: ContextVar[Entry | None] = ContextVar("request_log", default=None)


def request_id() -> str | None:
    return entry.line.id if (entry := current.get()) else None


def note_error(error: BatonError | None) -> None:
    if error is not None and (entry := current.get()):
        entry.line.error = type(error).__name__


def note_key(name: str) -> None:
    if entry := current.get():
        entry.line.key = name


@contextmanager
def logging_as(line: Line, with_ids: bool = False) -> Iterator[None]:
    entry = Entry(line, with_ids)
    token = current.set(entry)
    try:
        yield
    except asyncio.CancelledError:
        line.status = CLIENT_LEFT
        raise
    finally:
        current.reset(token)
        line.status, line.ms = line.status or 500, entry.ms()
        logger.info("request %s", msgspec.json.encode(line).decode())


def logged(app: ASGIApp, with_ids: bool) -> ASGIApp:
    async def run(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"].endswith("/health"):
            await app(scope, receive, send)
            return
        # Serve makes one unless the client did, and returns it as `x-request-id`.
        given = Headers(scope=scope).get("x-request-id") or uuid.uuid4().hex
        line = Line(id=given[:200], method=scope.get("method", "GET"), path=scope["path"][:200])

        async def watch(message: Message) -> None:
            if message["type"].endswith("http.response.start"):  # Also that of a refused WebSocket.
                line.status = message["status"]
                message["headers"] = [*message["headers"], (b"request-id", line.id.encode("latin-1"))]  # Anthropic's.
            await send(message)

        with logging_as(line, with_ids):
            await app(scope, receive, watch)

    return run
