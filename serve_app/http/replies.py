"""Sending replies, whole or as server-sent events. The API's `Writer` decides what the bytes are."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Any, Protocol

import msgspec
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from deployments.contracts.errors import BatonError
from deployments.contracts.events import Batch
from deployments.contracts.prompt import Prompt
from serve_app.http.sending import body_sender, on_its_own
from serve_app.pipeline.client import Pipeline, ReplyStream
from serve_app.telemetry import request_log

logger = logging.getLogger("ray.serve")

KEEP_ALIVE_S = 7.5
"""A keep-alive follows each such period in which nothing was sent, so no silence is twice as long."""

HOLE = "\0hole"

_INLINE_BATCHES = 2000
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


_encode = msgspec.json.Encoder().encode


def stream_start() -> Message:
    return {"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)}


def named_frame(event: dict[str, Any]) -> bytes:
    """A server-sent event that is named after its `type`."""
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), _encode(event))


def around_hole(frame: bytes) -> tuple[bytes, bytes]:
    """Most events differ from the one before only in their text, and are written by putting it between these two."""
    before, _, after = frame.rpartition(_encode(HOLE))
    return before, after


def filled(form: tuple[bytes, bytes], text: str) -> bytes:
    return form[0] + _encode(text) + form[1]


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return _encode(content)


class Writer(Protocol):
    """Writes one reply in one API."""

    def open(self) -> bytes: ...

    def write(self, batch: Batch) -> bytes: ...

    def keep_alive(self) -> bytes: ...

    def close(self, error: BatonError | None) -> bytes: ...

    def whole(self, batches: list[Batch]) -> Mapping[str, Any]:
        """The same reply, not streamed."""


async def respond(pipeline: Pipeline, prompt: Prompt, writer: Writer, stream: bool) -> Response:
    return StreamedReply(pipeline, prompt, writer) if stream else await _whole_reply(pipeline, prompt, writer)


async def _whole_reply(pipeline: Pipeline, prompt: Prompt, writer: Writer) -> Response:
    batches: list[Batch] = []
    async with pipeline.reply(prompt) as reply:
        while (more := await reply.take()) is not None:
            batches += more

    def write() -> Response:
        return Json(writer.whole(batches))

    is_large = len(batches) > _INLINE_BATCHES or prompt.decoding.logprobs is not None
    return await asyncio.to_thread(write) if is_large else write()


class StreamedReply(Response):
    """Sends its headers only once the engine has accepted the prompt, so that a refusal keeps its status.

    Serve cancels the task when the client disconnects, and that cancels the generation.
    """

    def __init__(self, pipeline: Pipeline, prompt: Prompt, writer: Writer) -> None:
        self._pipeline = pipeline
        self._prompt = prompt
        self._writer = writer
        self._sent = False
        self._keep_alive_due = False
        self._timer: asyncio.TimerHandle | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._pipeline.reply(self._prompt) as reply:
            await send(stream_start())
            error = None
            try:
                await on_its_own(self._stream(reply, body_sender(scope)))
            except BatonError as failure:
                error = failure
            except Exception:
                logger.exception("A request failed.")
                error = BatonError("The server failed while writing the reply.")
            finally:
                if self._timer is not None:
                    self._timer.cancel()
            request_log.note_error(error)
            await send({"type": "http.response.body", "body": self._writer.close(error)})

    async def _stream(self, reply: ReplyStream, send: Send) -> None:
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_S, self._tick, reply)
        data = self._writer.open()
        while True:
            if self._keep_alive_due:
                self._keep_alive_due = False
                data = data or self._writer.keep_alive()
            if data:
                self._sent = True
                await send({"type": "http.response.body", "body": data, "more_body": True})
            if (batches := await reply.take()) is None:
                return
            data = self._writer.write(batches[0]) if len(batches) == 1 else b"".join(map(self._writer.write, batches))

    def _tick(self, reply: ReplyStream) -> None:
        if not self._sent:
            self._keep_alive_due = True
            reply.wake()
        self._sent = False
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_S, self._tick, reply)
