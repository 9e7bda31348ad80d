"""The two kinds of stream: a foreground response as it is generated, and a background one from its event log."""

import asyncio
from collections.abc import Awaitable, Callable

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from deployments.contracts.errors import BatonError
from serve_app.access.sealing import Sealer
from serve_app.api.responses.writer import ResponseWriter
from serve_app.events import KEEP_ALIVE_S, EncodedEvent
from serve_app.http.sockets import SocketStream, turn_of
from serve_app.http.sse import EventStream
from serve_app.pipeline.client import Pipeline
from serve_app.runs.event_log import EventLogPoller
from serve_app.runs.leases import LeasedRun
from serve_app.runs.manager import Outcome, RunManager
from serve_app.runs.plan import Plan
from serve_app.runs.run import Run
from serve_app.store.records import NewResponse
from serve_app.telemetry import request_log


class LiveStream(Response):
    """Sends its headers once the engine has accepted the prompt and the response is stored as running."""

    def __init__(
        self,
        run: Run,
        pipeline: Pipeline,
        stored_as: tuple[RunManager, NewResponse] | None,
        conclude: Callable[[BatonError | None], Awaitable[Outcome]],
    ) -> None:
        """For a response that is not stored, `stored_as` is None, and `conclude` ends it instead of the manager."""
        self._run = run
        self._pipeline = pipeline
        self._stored_as = stored_as
        self._conclude = conclude
        self._leased: LeasedRun | None = None
        self._keep_alive_task: asyncio.Task[None] | None = None
        """None until the headers have been sent."""
        self._is_sending = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        turn, writer = turn_of(scope), self._run.writer
        self._stream = SocketStream(scope, send, turn) if turn else EventStream(scope, send)
        writer.open()
        error = None
        try:
            await self._run.generate(self._pipeline, self._flush)
            if self._keep_alive_task is None:  # The request wanted no reply.
                await self._flush()
        except BatonError as failure:
            if self._keep_alive_task is None:
                raise
            error = failure
        finally:
            # This also runs when Serve cancels the task because the client has left.
            if self._keep_alive_task:
                self._keep_alive_task.cancel()
            del self._keep_alive_task  # Its traceback would keep this stream and its history in a reference cycle.
            ending = self._stored_as[0].end(self._leased, error) if self._stored_as and self._leased else None
        response, error = await (asyncio.shield(ending) if ending else self._conclude(error))
        request_log.note_error(error)
        writer.close(response, error)
        await self._stream.close(writer.take(), with_done=True)

    async def _flush(self) -> None:
        if self._keep_alive_task is None:
            if self._stored_as:
                manager, new = self._stored_as
                self._leased = await manager.begin(self._run, new)
            await self._stream.start()
            self._keep_alive_task = asyncio.create_task(self._keep_alive())
        while self._is_sending:  # noqa: ASYNC110 (a lock would add to the cost of every token)
            await asyncio.sleep(0.01)
        self._is_sending = True
        try:
            if events := self._run.take_events():
                await self._stream.send(events)
        finally:
            self._is_sending = False

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_S)
            await self._flush()


class StoredStream(Response):
    """Replays a background response's events and then follows them. The run goes on if the client disconnects."""

    def __init__(self, poller: EventLogPoller, response_id: str, body: bytes, after: int) -> None:
        self._poller = poller
        self._id = response_id
        self._body = body
        self._after = after

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = EventStream(scope, send)
        await stream.start()
        while not (new := await self._poller.next(self._id, self._after, 2 * KEEP_ALIVE_S)).has_ended:
            self._after = new.last_sequence
            # The run's own keep-alives are stored events. A comment stands in while no replica can store one.
            await (stream.send(new.events) if new.events else stream.comment(b"waiting"))
        await stream.close(self._deletion_events() if new.was_deleted else new.events, with_done=True)

    def _deletion_events(self) -> list[EncodedEvent]:
        writer = ResponseWriter(Plan(msgspec.json.decode(self._body)), None, Sealer([]))
        writer.last_sequence = self._after
        error = BatonError("The response was deleted.")
        writer.close(writer.final(error), error)
        return writer.take()
