"""The called replica's end of its channels. It runs each call in a task, and streams the call's items back."""

import asyncio
import hmac
import logging
import secrets
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from time import monotonic
from typing import Any

import msgspec

from deployments.contracts.capacity import Demand
from deployments.contracts.errors import BatonError, InvalidRequest, Unavailable, cause_of
from deployments.telemetry import tracing
from deployments.transport.connection import FramedConnection
from deployments.transport.envelope import VERSION, Call, CalleeFrame, CallerFrame, CallFailure, encode, incompatible
from deployments.transport.slots import Limits, Slots

logger = logging.getLogger("ray.serve")

Handler = Callable[[Call, Callable[[Any], None]], Awaitable[None]]
"""Serves one call, and passes each item of the reply to its second argument. It may not change an item afterwards."""

MAX_SILENT_BEATS = 60
"""After this many, a caller counts as gone and its calls are cancelled. One that dies is noticed at once."""
REPORT_S = 0.2
"""The demand is worked out at most this often, since that walks all the conversations."""
_SECRET_BYTES = 32
_LAST_CALLS_S = 3
"""How long a draining replica that has no work waits for its callers to disconnect."""

_decode = msgspec.msgpack.Decoder(CallerFrame).decode


class ChannelServer:
    def __init__(
        self,
        stage: str,
        handlers: Mapping[str, Handler],
        limits: Callable[[], Limits] = Limits,
        demand: Callable[[], Demand] = Demand,
    ) -> None:
        self.secret = secrets.token_bytes(_SECRET_BYTES)
        """A connection must begin with it. Callers learn it from Serve's controller."""
        self.slots = Slots(limits)
        self.callers: set[_Caller] = set()
        self.is_draining = False
        self.is_lingering = False
        self._demand = demand
        self._report_at = 0.0
        self.stage = stage
        self._handlers = handlers

    def accept(self) -> asyncio.Protocol:
        """The protocol for a new connection."""
        return _Caller(self)

    def add(self, caller: "_Caller") -> None:
        self.callers.add(caller)
        self._report_at = 0  # Its first frame needs a report.

    def linger(self) -> None:
        """Tell the callers to send only the next turns of this replica's conversations, until `drain` is called."""
        self._announce_drain(is_lingering=True)

    async def drain(self) -> None:
        """Tell the callers to send their new calls elsewhere, and return once the running calls have ended."""
        self._announce_drain(is_lingering=False)
        idle_s = 0.0
        while self.callers and idle_s < _LAST_CALLS_S:  # A caller disconnects when its last call here has ended.
            await asyncio.sleep(0.05)
            idle_s = 0 if self.slots.count else idle_s + 0.05
        self.disconnect()

    def disconnect(self) -> None:
        for caller in list(self.callers):
            caller.close()

    def report_if_due(self) -> None:
        """All callers get a report at once, since each adds to it only what it sends afterwards."""
        if (now := monotonic()) >= self._report_at:
            self._report_at = now + REPORT_S
            if (demand := self._demand()).capacity:
                for caller in self.callers:
                    caller.report(demand)

    async def run(self, call: Call, send: Callable[[Any], None]) -> None:
        if call.version > VERSION:
            raise incompatible(f"it has version {call.version}, and {self.stage} reads up to {VERSION}")
        if (handler := self._handlers.get(call.method)) is None:
            raise incompatible(f"{self.stage} has no method `{call.method}`")
        async with self.slots:
            with tracing.span(self.stage, call.trace) as call.trace:
                await handler(call, send)

    def _announce_drain(self, is_lingering: bool) -> None:
        self.is_draining, self.is_lingering = True, is_lingering
        for caller in self.callers:
            caller.flush_soon()


class _Caller(FramedConnection):
    def __init__(self, server: ChannelServer) -> None:
        super().__init__(MAX_SILENT_BEATS)
        self._server = server
        self._offered_secret: bytes | None = b""
        """None once the caller has proved that it knows the secret. Until then nothing is parsed or sent."""
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._queued: CalleeFrame[Any] = CalleeFrame()

    def data_received(self, data: bytes) -> None:
        if self._offered_secret is not None:
            data = self._offered_secret = self._offered_secret + data
            if len(data) < _SECRET_BYTES:
                return
            if not hmac.compare_digest(data[:_SECRET_BYTES], self._server.secret):
                self.close()
                return
            self._offered_secret, data = None, data[_SECRET_BYTES:]
            self._server.add(self)
            self.flush_soon()  # The caller waits for a first frame before it sends calls.
        super().data_received(data)

    def send_heartbeat(self) -> None:
        if self._offered_secret is None:
            self.flush_soon()

    def frame_received(self, frame: memoryview) -> None:
        received = _decode(frame)
        for call in received.calls:
            self._tasks[call.id] = self._loop.create_task(self._run(call))
        for call_id in received.cancelled:
            if task := self._tasks.pop(call_id, None):
                task.cancel()

    def closed(self) -> None:
        self._server.callers.discard(self)
        while self._tasks:
            self._tasks.popitem()[1].cancel()

    def report(self, demand: Demand) -> None:
        self._queued.demand = demand
        self.flush_soon()

    def take_frame(self) -> bytes:
        self._server.report_if_due()
        frame, self._queued = self._queued, CalleeFrame()
        frame.other_calls = max(self._server.slots.count - len(self._tasks), 0)
        frame.is_draining, frame.is_lingering = self._server.is_draining, self._server.is_lingering
        try:
            return encode(frame)
        except Exception:
            return encode(self._without_faulty_items(frame))

    def _send(self, call_id: int, item: Any) -> None:
        self._queued.call_ids.append(call_id)
        self._queued.items.append(item)
        self.flush_soon()

    async def _run(self, call: Call) -> None:
        # A cancellation that does not come from the caller, such as one inside an engine, must end the call too.
        error: BatonError | None = Unavailable("The request was cancelled inside the server.")
        try:
            await self._server.run(call, partial(self._send, call.id))
            error = None
        except BatonError as failure:
            if not isinstance(failure, InvalidRequest):
                failure.cause = failure.cause or f"{self._server.stage}: {cause_of(failure)}"
            # A traceback's frames would hold the call's body in a reference cycle, here and below.
            error = failure.with_traceback(None)
        except asyncio.CancelledError as cancelled:
            cancelled.__traceback__ = None
            raise
        except Exception as fault:
            error = _internal_error(f"The request {call.request_id} for {call.model!r} failed.")
            error.cause = f"{self._server.stage}: {cause_of(fault)}"
        finally:
            if self._tasks.pop(call.id, None):
                self._queued.ended.append((call.id, CallFailure.of(error) if error else None))
                self.flush_soon()

    def _without_faulty_items(self, frame: CalleeFrame[Any]) -> CalleeFrame[Any]:
        """An item that cannot be encoded fails its own call, and must not cost the others their frame."""
        failures: dict[int, CallFailure | None] = {}
        items, frame.call_ids, frame.items = zip(frame.call_ids, frame.items, strict=True), [], []
        for call_id, item in items:
            try:
                if call_id not in failures:
                    frame.items.append(msgspec.Raw(encode(item)))
                    frame.call_ids.append(call_id)
            except Exception:
                failures[call_id] = CallFailure.of(_internal_error("An item of a reply cannot be encoded."))
                if task := self._tasks.pop(call_id, None):
                    task.cancel()
        frame.ended = list((dict(frame.ended) | failures).items())
        return frame


def _internal_error(summary: str) -> BatonError:
    """Log the exception that is being handled. Its text may quote a request, so the client is not shown it."""
    logger.exception("%s", summary)
    return BatonError("The server failed on this request.")
