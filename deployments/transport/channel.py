"""The calling replica's end of a channel: one connection to one replica, which carries all the calls between them."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from functools import cache
from typing import Any, Generic, Protocol, TypeVar

import msgspec
from msgspec.structs import replace

from deployments.contracts.capacity import Demand
from deployments.contracts.errors import BatonError, Lost
from deployments.transport.connection import FramedConnection
from deployments.transport.envelope import Call, CalleeFrame, CallerFrame, encode, incompatible

logger = logging.getLogger("ray.serve")

Item = TypeVar("Item")
Item_contra = TypeVar("Item_contra", contravariant=True)


class Sink(Protocol[Item_contra]):
    """Takes one call's items in order, and then exactly one `end`, unless the call was cancelled."""

    def put(self, item: Item_contra) -> None: ...

    def end(self, error: BatonError | None) -> None: ...


@cache
def _frame_decoder(item_type: Any) -> Callable[[memoryview], CalleeFrame[Any]]:
    decoder: msgspec.msgpack.Decoder[CalleeFrame[Any]] = msgspec.msgpack.Decoder(CalleeFrame[item_type])
    return decoder.decode


class Channel(FramedConnection, Generic[Item]):
    def __init__(self, secret: bytes, item_type: Any, max_silent_beats: int, on_change: Callable[[], None]) -> None:
        """`on_change` is called whenever `is_usable` or `is_lingering` has changed."""
        super().__init__(max_silent_beats)
        self.is_usable = False
        """Whether the replica has answered, and takes new calls."""
        self.is_lingering = False
        """Whether the replica is being stopped, but still takes the next turns of its conversations."""
        self.demand: Demand | None = None
        self.disconnected = asyncio.Event()
        self._secret = secret
        self._item_type = item_type
        self._decode = _frame_decoder(item_type)
        self._on_change = on_change
        self._is_retired = False
        self._other_calls = 0
        self._ids = itertools.count()
        self._sinks: dict[int, Sink[Item]] = {}
        self._queued = CallerFrame()

    @property
    def load(self) -> int:
        """The replica's calls: this caller's own, and the others' as of the last frame."""
        return len(self._sinks) + self._other_calls

    def start(self, call: Call, sink: Sink[Item]) -> int:
        """Send a call, and return the id that cancels it."""
        call_id = next(self._ids)
        self._sinks[call_id] = sink
        self._queued.calls.append(replace(call, id=call_id))
        self.flush_soon()
        return call_id

    def cancel(self, call_id: int) -> None:
        if self._sinks.pop(call_id, None) is not None:
            self._queued.cancelled.append(call_id)
            self.flush_soon()

    def retire(self) -> None:
        """Take no new calls, and disconnect once the running ones have ended."""
        self._is_retired = True
        self._set_state()
        if not self._sinks:
            self.close()

    def unlist(self) -> None:
        """Serve unlists a replica before it stops it. One with conversations has yet to say whether it lingers."""
        if not self._is_retired and self.demand and self.demand.resident:
            self._set_state(is_lingering=True)
        else:
            self.retire()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        assert self._transport
        self._transport.write(self._secret)

    def take_frame(self) -> bytes:
        frame, self._queued = self._queued, CallerFrame()
        return encode(frame)

    def frame_received(self, frame: memoryview) -> None:
        try:
            received = self._decode(frame)
        except msgspec.ValidationError:
            received = self._decode_apart(frame)
        sinks = self._sinks
        for call_id, item in zip(received.call_ids, received.items, strict=True):
            if (sink := sinks.get(call_id)) is not None:
                try:
                    sink.put(item)
                except Exception:  # One call's fault must not end the connection that carries the others.
                    logger.exception("A request failed.")
                    self._fail(call_id, BatonError("The server failed while reading the reply."))
        for call_id, failure in received.ended:
            self._end(call_id, failure.error() if failure else None)
        self._other_calls = received.other_calls
        self.demand = received.demand or self.demand
        if self._is_retired or (received.is_draining and not received.is_lingering):
            self.retire()
        elif received.is_lingering:
            self._set_state(is_lingering=True)
        elif not self.is_lingering:
            self._set_state(is_usable=True)

    def closed(self) -> None:
        self.retire()
        self.disconnected.set()
        for call_id in list(self._sinks):
            self._end(call_id, Lost("The replica that served this request is gone or does not answer."))

    def _decode_apart(self, frame: memoryview) -> CalleeFrame[Any]:
        """Fail only the calls that have an item which this release cannot read."""
        received = _frame_decoder(msgspec.Raw)(frame)
        items, received.call_ids, received.items = zip(received.call_ids, received.items, strict=True), [], []
        failed = set()
        for call_id, item in items:
            try:
                if call_id not in failed:
                    received.items.append(msgspec.msgpack.decode(item, type=self._item_type))
                    received.call_ids.append(call_id)
            except msgspec.ValidationError as error:
                failed.add(call_id)
                self._fail(call_id, incompatible(str(error)))
        return received

    def _fail(self, call_id: int, error: BatonError) -> None:
        self._queued.cancelled.append(call_id)
        self.flush_soon()
        self._end(call_id, error)

    def _end(self, call_id: int, error: BatonError | None) -> None:
        if (sink := self._sinks.pop(call_id, None)) is not None:
            try:
                sink.end(error)
            except Exception:
                logger.exception("A request failed.")

    def _set_state(self, is_usable: bool = False, is_lingering: bool = False) -> None:
        if is_usable != self.is_usable or is_lingering != self.is_lingering:
            self.is_usable, self.is_lingering = is_usable, is_lingering
            self._on_change()
