"""Sending a generated reply, either as server-sent events or collected into one JSON body."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar, NamedTuple, Protocol

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from deployments.contracts.errors import BatonError, cause_of
from deployments.contracts.events import Batch, Finish, PartDelta
from deployments.contracts.prompt import Prompt
from serve_app.events import KEEP_ALIVE_S, ApiEvent, Fields, encode_json
from serve_app.http.sse import EventStream, whole_stream
from serve_app.pipeline.client import Pipeline
from serve_app.pipeline.stream import ReplyStream
from serve_app.telemetry import request_log

logger = logging.getLogger("ray.serve")

_MAX_INLINE_BATCHES = 2000
"""A longer reply is collected in a thread."""


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return encode_json(content)


class Writer(Protocol):
    """Turns the neutral batches of one reply into the events of one API."""

    ends_with_done: ClassVar[bool]
    """Whether the API's server-sent events end with a `[DONE]` line."""

    def open(self) -> list[ApiEvent]: ...

    def write(self, batches: list[Batch]) -> list[ApiEvent]: ...

    def keep_alive(self) -> list[ApiEvent]: ...

    def close(self, error: BatonError | None) -> list[ApiEvent]: ...

    def collect(self, events: list[ApiEvent]) -> Fields:
        """Folds the events from `open` and `write` into the body of an unstreamed reply."""


class Keeper(NamedTuple):
    """Stores a whole reply before the client hears of its end."""

    writer: Writer
    """One that has written nothing, for a reply that is streamed."""
    save: Callable[[Fields], Awaitable[None]]


async def respond(
    pipeline: Pipeline, prompt: Prompt, writer: Writer, stream: bool, keeper: Keeper | None = None
) -> Response:
    if stream:
        return StreamedReply(pipeline, prompt, writer, keeper)
    batches: list[Batch] = []
    async with pipeline.reply(prompt) as reply:
        while (more := await reply.take()) is not None:
            batches += more
    body = await _collected(pipeline, prompt, writer, batches)
    if keeper:
        await keeper.save(body)
    return Json(body)


def finished_reply(writer: Writer, finish: Finish, stream: bool) -> Response:
    """A reply for which the model has nothing more to write."""
    events = writer.open() + writer.write([Batch(0, [], [finish])])
    return whole_stream(events + writer.close(None)) if stream else Json(writer.collect(events))


def _coalesced(batches: list[Batch]) -> list[Batch]:
    """Joins each choice's consecutive batches of one delta, so that a writer handles a whole text at once."""
    groups: list[tuple[Batch, list[str]]] = []
    open_groups: dict[int, tuple[Batch, list[str]]] = {}
    for batch in batches:
        if len(batch.events) == 1 and type(delta := batch.events[0]) is PartDelta:
            if (group := open_groups.get(batch.choice)) is None:
                groups.append(group := (Batch(batch.choice, [], [], None if batch.logprobs is None else []), []))
                open_groups[batch.choice] = group
            group[0].token_ids += batch.token_ids
            if batch.logprobs and group[0].logprobs is not None:
                group[0].logprobs += batch.logprobs
            group[1].append(delta.text)
        else:
            open_groups.pop(batch.choice, None)
            groups.append((batch, []))
    for batch, texts in groups:
        if texts:
            batch.events.append(PartDelta("".join(texts)))
    return [batch for batch, _ in groups]


async def _collected(pipeline: Pipeline, prompt: Prompt, writer: Writer, batches: list[Batch]) -> Fields:
    def collect() -> Fields:
        return writer.collect(writer.open() + writer.write(_coalesced(batches)))

    is_large = len(batches) > _MAX_INLINE_BATCHES or prompt.decoding.logprobs is not None or prompt.shows_itself
    return await pipeline.in_thread(collect) if is_large else collect()


class StreamedReply(Response):
    """Sends its headers only once the engine has accepted the prompt, so that a refusal keeps its status.

    Serve cancels the task when the client disconnects, and that cancels the generation.
    """

    def __init__(self, pipeline: Pipeline, prompt: Prompt, writer: Writer, keeper: Keeper | None) -> None:
        self._keeper = keeper
        self._pipeline = pipeline
        self._prompt = prompt
        self._writer = writer
        self._sent = False
        self._keep_alive_due = False
        self._timer: asyncio.TimerHandle | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._pipeline.reply(self._prompt) as reply:
            stream = EventStream(scope, send)
            await stream.start()
            error = None
            try:
                # Without a task of its own, each token's wake-up would resume every middleware's frame.
                await asyncio.create_task(self._forward(reply, stream))
            except BatonError as failure:
                error = failure
            except Exception as fault:
                logger.exception("A request failed.")
                error = BatonError("The server failed while writing the reply.")
                error.cause = cause_of(fault)
            finally:
                if self._timer is not None:
                    self._timer.cancel()
            request_log.note_error(error)
            await stream.close(self._writer.close(error), with_done=self._writer.ends_with_done)

    async def _forward(self, reply: ReplyStream, stream: EventStream) -> None:
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_S, self._tick, reply)
        events, kept = self._writer.open(), list[Batch]()
        while True:
            if self._keep_alive_due:
                self._keep_alive_due = False
                events = events or self._writer.keep_alive()
            if events:
                self._sent = True
                await stream.send(events)
            if (batches := await reply.take()) is None:
                break
            events = self._writer.write(batches)
            if self._keeper:
                kept += batches
        if self._keeper:
            await self._keeper.save(await _collected(self._pipeline, self._prompt, self._keeper.writer, kept))

    def _tick(self, reply: ReplyStream) -> None:
        if not self._sent:
            self._keep_alive_due = True
            reply.wake()
        self._sent = False
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_S, self._tick, reply)
