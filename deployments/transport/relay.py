"""Batched streaming between replicas.

A streamed item on a handle costs far more than the token in it. So each request makes its own
call, but the first open call from one replica to another is the *carrier*: it sends a frame with
the new items of all their requests whenever the loop is free.

Each item is a line of JSON with its request's key and its own number, and the sender keeps each
request's lines in a log. The receiver drops the numbers that it already has, so sending twice is
harmless. Two rules then make the relay lossless without acknowledgements:

- A call that takes over as carrier sends every open log from its start.
- Every other call sends its own request's whole log before it ends, in case the carrier was
  cancelled with frames still on their way.

A request that has nothing to say gets a sign of life, so that the receiver can tell a frozen replica from a slow one.
"""

import asyncio
import contextvars
import itertools
import logging
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from deployments.contracts.errors import ERRORS_BY_NAME, BatonError, Lost, Unavailable

logger = logging.getLogger("ray.serve")

Argument = TypeVar("Argument")
Item = TypeVar("Item")
Item_contra = TypeVar("Item_contra", contravariant=True)

FRAME_BYTES = 1 << 20
"""A frame ends here, even inside a line. gRPC's default cap is 4 MiB."""
BEAT_S = 2.0
SILENT_BEATS = 6
"""After this many, a call counts as lost. Beats are counted, not timed, so a receiver that was paused blames nobody."""

Address = tuple[str, int]
"""The receiver's name and its key for the request."""


class _End(msgspec.Struct, array_like=True, tag=-1):
    """The last item of a log."""

    error: tuple[str, str, str | None] | None = None


class _Alive(msgspec.Struct, array_like=True, tag=-2):
    pass


class _Beat:
    """Calls `action` regularly for as long as it returns true."""

    def __init__(self, action: Callable[[], bool]) -> None:
        self._action = action
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(BEAT_S, self._fire, context=contextvars.Context())

    def _fire(self) -> None:
        self._timer = None
        if self._action():
            self.start()


_encode = msgspec.json.Encoder().encode
_CARRIED, _COPY = b"c", b"o"
"""A frame's first byte. The copy of a request's own log need not be read once that request has ended."""


class _Call:
    """One request on the sending side."""

    def __init__(self, key: int, lane: "_Lane") -> None:
        self.key = key
        self.lane = lane
        self.log = bytearray()
        self.count = 0
        self.count_at_beat = 0
        self.ended = False
        self.wake = asyncio.Event()

    def put(self, item: msgspec.Struct) -> None:
        line, lane = _encode((self.key, self.count, item)) + b"\n", self.lane
        self.count += 1
        self.log += line
        if not lane.unsent and lane.carrier:
            lane.carrier.wake.set()
        lane.unsent += line

    async def run(self, work: Callable[[Callable[[Any], None]], Awaitable[None]]) -> None:
        # A cancellation from below, such as of a call to the next stage, must end the log too.
        error: BatonError | None = Unavailable("The request was cancelled inside the server.")
        try:
            await work(self.put)
            error = None
        except BatonError as failure:
            error = failure
        except Exception:
            logger.exception("A request failed.")
            error = BatonError("The server failed while generating the reply.")
        finally:
            self.ended = True
            if self.key in self.lane.calls:
                self.put(_End((type(error).__name__, error.message, error.param) if error else None))
                self.wake.set()


class _Lane:
    """The open calls from one receiver."""

    def __init__(self) -> None:
        self.calls: dict[int, _Call] = {}
        self.unsent = bytearray()
        self.carrier: _Call | None = None

    def join(self, key: int) -> _Call:
        call = self.calls[key] = _Call(key, self)
        self.carrier = self.carrier or call
        return call

    def leave(self, call: _Call) -> None:
        del self.calls[call.key]
        if self.carrier is call:
            self.carrier = next(reversed(self.calls.values()), None)
            self.unsent = bytearray().join(other.log for other in self.calls.values())
        if self.carrier is not None and (self.unsent or len(self.calls) == 1):
            self.carrier.wake.set()

    def take_frame(self) -> bytes:
        frame = _CARRIED + self.unsent[:FRAME_BYTES]
        del self.unsent[:FRAME_BYTES]
        return frame


def _whole_log(call: _Call) -> Iterator[bytes]:
    for start in range(0, len(call.log), FRAME_BYTES):
        yield _COPY + call.log[start : start + FRAME_BYTES]


class Sender(Generic[Item]):
    """The called replica's end. Items are structs, tagged with numbers from 0 up."""

    def __init__(self) -> None:
        self._lanes: dict[str, _Lane] = {}
        self._beat = _Beat(self._give_signs)

    def _give_signs(self) -> bool:
        for lane in self._lanes.values():
            for call in lane.calls.values():
                if call.count == call.count_at_beat and not call.ended:
                    call.put(_Alive())
                call.count_at_beat = call.count
        return bool(self._lanes)

    async def stream(
        self, address: Address, work: Callable[[Callable[[Item], None]], Awaitable[None]]
    ) -> AsyncIterator[bytes]:
        """Run `work(put)` for one request and yield the frames of its call. Closing the call cancels the work."""
        receiver, key = address
        lane = self._lanes.get(receiver) or self._lanes.setdefault(receiver, _Lane())
        call = lane.join(key)
        self._beat.start()
        worker = asyncio.create_task(call.run(work))

        def leave(_: object = None) -> None:
            if lane.calls.get(key) is call:
                worker.cancel()
                lane.leave(call)
                if not lane.calls:
                    del self._lanes[receiver]

        # If the call is cancelled while a frame is being written, Serve leaves this generator to
        # the garbage collector. The other requests cannot wait for that.
        reader = asyncio.current_task()
        assert reader is not None
        reader.add_done_callback(leave)
        try:
            while True:
                if lane.carrier is not call:
                    if call.ended:
                        leave()
                        for frame in _whole_log(call):
                            yield frame
                        return
                elif lane.unsent:
                    yield lane.take_frame()
                    continue
                elif call.ended and len(lane.calls) == 1:
                    return
                call.wake.clear()
                await call.wake.wait()
        finally:
            reader.remove_done_callback(leave)
            leave()


class Sink(Protocol[Item_contra]):
    """Takes one request's items, each once and in order, and then exactly one `end` unless it was cancelled."""

    def put(self, item: Item_contra) -> None: ...

    def end(self, error: BatonError | None) -> None: ...


class Frames(Protocol):
    """An open call, such as Serve's `DeploymentResponseGenerator`."""

    def __aiter__(self) -> AsyncIterator[bytes]: ...

    def cancel(self) -> None: ...


class _Request(Generic[Item]):
    """One request on the receiving side."""

    def __init__(self, sink: Sink[Item]) -> None:
        self.sink = sink
        self.received = 0
        self.silent_beats = 0


class Receiver(Generic[Item]):
    """The calling replica's end. It sorts the frames of all its open calls to their requests."""

    def __init__(self, item_type: Any) -> None:
        self._name = uuid.uuid4().hex
        line: Any = tuple.__class_getitem__((int, int, item_type | _End | _Alive))
        self._decode = msgspec.json.Decoder(line).decode_lines
        self._keys = itertools.count()
        self._requests: dict[int, _Request[Item]] = {}
        self._calls: dict[int, tuple[Frames, asyncio.Task[None]]] = {}
        self._beat = _Beat(self._end_silent)

    def open(self, call: Callable[[Address, Argument], Frames], argument: Argument, sink: Sink[Item]) -> int:
        """Make a request's call, and return the key that cancels it."""
        key = next(self._keys)
        frames = call((self._name, key), argument)
        self._requests[key] = _Request(sink)
        self._calls[key] = frames, asyncio.create_task(self._read(key, frames))
        self._beat.start()
        return key

    def cancel(self, key: int) -> None:
        """Stop a request. One that has ended is left alone, because its call may be carrying for others."""
        if self._requests.pop(key, None) is not None:
            frames, reader = self._calls.pop(key)
            frames.cancel()
            # Serve's `cancel` misses a call that was assigned to a replica in this very turn of the
            # loop. By the next turn the reader is waiting on that call, and cancelling it works.
            asyncio.get_running_loop().call_soon(reader.cancel)

    def _end_silent(self) -> bool:
        for key, request in list(self._requests.items()):
            request.silent_beats += 1
            if request.silent_beats > SILENT_BEATS and key in self._requests:
                self.cancel(key)
                lost = Lost("The replica that served this request does not answer.")
                lost.may_have_arrived = request.received > 0  # Or else it has only waited for a replica to start.
                request.sink.end(lost)
        return bool(self._requests)

    async def _read(self, key: int, frames: Frames) -> None:
        ending: BatonError = Lost("The replica that served this request is gone or could not be reached.")
        partial: list[bytes] = []
        try:
            async for frame in frames:
                if frame.startswith(_CARRIED) or key in self._requests:
                    lines, newline, rest = frame[1:].rpartition(b"\n")
                    if newline:
                        self._deliver(b"".join([*partial, lines]))
                        partial.clear()
                    partial.append(rest)
        except Exception as error:
            if type(error).__name__ in ("BackPressureError", "DeploymentUnavailableError"):  # Serve's refusals.
                ending = Unavailable("The next stage is overloaded, or could not start.")
            elif key in self._requests:
                logger.warning("A call to another replica failed: %s", type(error).__name__)
        finally:
            self._calls.pop(key, None)
            if request := self._requests.pop(key, None):
                request.sink.end(ending)

    def _deliver(self, lines: bytes) -> None:
        try:
            items = self._decode(lines)
        except msgspec.DecodeError:
            self._deliver_apart(lines.split(b"\n"))
            return
        for key, number, item in items:
            # Each call sends a log from its start, so there are no gaps.
            if (request := self._requests.get(key)) is None or number != request.received:
                continue
            request.received += 1
            request.silent_beats = 0
            try:
                if (kind := type(item)) is _End:
                    del self._requests[key]
                    request.sink.end(item.error and ERRORS_BY_NAME[item.error[0]](*item.error[1:]))
                elif kind is not _Alive:
                    request.sink.put(item)
            except Exception:
                self._fail(key, request)

    def _deliver_apart(self, lines: list[bytes]) -> None:
        for line in lines:
            try:
                self._decode(line)
            except msgspec.DecodeError:
                if request := self._requests.get(key := msgspec.json.decode(line)[0]):
                    self._fail(key, request)
            else:
                self._deliver(line)

    def _fail(self, key: int, request: _Request[Item]) -> None:
        """One request's fault must not end the call that carries the others."""
        logger.exception("A request failed.")
        self.cancel(key)
        request.sink.end(BatonError("The server failed while reading the reply."))
