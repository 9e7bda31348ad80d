"""The two kinds of stream: a foreground response as it is generated, and a background one as it is stored."""

import asyncio
from collections.abc import Awaitable, Callable

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from deployments.contracts.errors import BatonError
from serve_app.access.sealing import Sealer
from serve_app.api.responses.writer import DONE, ResponseWriter
from serve_app.http.replies import KEEP_ALIVE_S, stream_start
from serve_app.http.sending import body_sender
from serve_app.pipeline.client import Pipeline
from serve_app.runs.following import EventLogPoller
from serve_app.runs.leases import LeasedRun
from serve_app.runs.manager import Outcome, RunManager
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
        """`conclude` ends a response that is not stored."""
        self._run = run
        self._pipeline = pipeline
        self._stored_as = stored_as
        self._conclude = conclude
        self._leased: LeasedRun | None = None
        self._keep_alive_task: asyncio.Task[None] | None = None
        self._is_sending = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, self._send_body, writer = send, body_sender(scope), self._run.writer
        writer.open()
        error = None
        try:
            await self._run.generate(self._pipeline, self._flush)
        except BatonError as failure:
            if self._keep_alive_task is None:
                raise
            error = failure
        finally:
            # Also when Serve cancels this task, because the client has left.
            if self._keep_alive_task:
                self._keep_alive_task.cancel()
            ending = self._stored_as[0].end(self._leased, error) if self._stored_as and self._leased else None
        response, error = await (asyncio.shield(ending) if ending else self._conclude(error))
        request_log.note_error(error)
        writer.close(response, error)
        await send({"type": "http.response.body", "body": writer.take() + DONE})

    async def _flush(self) -> None:
        if self._keep_alive_task is None:
            if self._stored_as:
                manager, new = self._stored_as
                self._leased = await manager.begin(self._run, new)
            await self._send(stream_start())
            self._keep_alive_task = asyncio.create_task(self._keep_alive())
        while self._is_sending:  # noqa: ASYNC110 (a lock would cost every token something)
            await asyncio.sleep(0.01)
        self._is_sending = True
        try:
            if frames := self._run.frames():
                await self._send_body({"type": "http.response.body", "body": frames, "more_body": True})
        finally:
            self._is_sending = False

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_S)
            await self._flush()


class StoredStream(Response):
    """Replays a background response's events and then follows them. The client's leaving changes nothing."""

    def __init__(self, poller: EventLogPoller, response_id: str, body: bytes, after: int) -> None:
        self._poller = poller
        self._id = response_id
        self._body = body
        self._after = after

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send(stream_start())
        while not (new_events := await self._poller.next(self._id, self._after, 2 * KEEP_ALIVE_S)).has_ended:
            self._after = new_events.last_sequence
            # The run's own keep-alives are stored events. A comment fills in while nobody can store one.
            await send({"type": "http.response.body", "body": new_events.frames or b": waiting\n\n", "more_body": True})
        last = self._deleted() if new_events.was_deleted else new_events.frames
        await send({"type": "http.response.body", "body": last + DONE})

    def _deleted(self) -> bytes:
        writer = ResponseWriter(msgspec.json.decode(self._body), {}, Sealer([]), has_events=True)
        writer.last_sequence = self._after
        error = BatonError("The response was deleted.")
        writer.close(writer.final(error), error)
        return writer.take()
