"""One end of a channel's TCP connection: framing, batching and heartbeats.

A frame is four bytes of length and then that many bytes of MessagePack. Whatever is queued during one turn of the event
loop leaves as one frame, so a busy replica sends few large frames and an idle one sends at once.
"""

import asyncio
import contextvars
from abc import ABC, abstractmethod
from typing import cast

HEARTBEAT_S = 1.0
MAX_FRAME_BYTES = 2**31
_HEADER_BYTES = 4
_LARGE_FRAME_BYTES = 2**17
"""From this size on, a frame is not copied behind its header. The loop writes the two together."""


class FramedConnection(asyncio.Protocol, ABC):
    def __init__(self, max_silent_beats: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._pieces: list[bytes] = []
        """What has arrived of an incomplete frame. It is joined once, when the `_missing` bytes have come."""
        self._missing = 0
        self._is_flush_due = False
        self._heartbeat: asyncio.TimerHandle | None = None
        self._max_silent_beats = max_silent_beats
        self.silent_beats = 0
        """Heartbeats sent since the peer was last heard. They are counted and not timed, so that a process which was
        itself paused does not blame its peers."""

    @abstractmethod
    def take_frame(self) -> bytes:
        """Encode everything that is queued, and empty the queue."""

    @abstractmethod
    def frame_received(self, frame: memoryview) -> None: ...

    @abstractmethod
    def closed(self) -> None: ...

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._schedule_heartbeat()

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()

    def data_received(self, data: bytes) -> None:
        self.silent_beats = 0
        if self._pieces:
            self._pieces.append(data)
            self._missing -= len(data)
            if self._missing > 0:
                return
            data = b"".join(self._pieces)
            self._pieces.clear()
        rest = memoryview(data)
        while rest and self._transport:
            end = _HEADER_BYTES + (int.from_bytes(rest[:_HEADER_BYTES]) if len(rest) >= _HEADER_BYTES else 0)
            if end > MAX_FRAME_BYTES:
                raise ValueError(f"A frame of {end} bytes is over the limit.")  # The loop logs it and disconnects.
            if len(rest) < end:
                # After a frame, the rest is copied, or it would keep that frame in memory.
                self._pieces.append(data if len(rest) == len(data) else bytes(rest))
                self._missing = end - len(rest)
                return
            self.frame_received(rest[_HEADER_BYTES:end])
            rest = rest[end:]

    def flush_soon(self) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            self._loop.call_soon(self._flush)

    def close(self) -> None:
        """Disconnect at once. The peer treats whatever it has not received as lost, and so nothing needs flushing."""
        transport, self._transport = self._transport, None
        if transport:
            if self._heartbeat:
                self._heartbeat.cancel()
            self._pieces.clear()
            transport.abort()
            self.closed()

    def _flush(self) -> None:
        self._is_flush_due = False
        if self._transport and not self._transport.is_closing():
            try:
                frame = self.take_frame()
            except BaseException:
                self.close()  # The calls are then resumed. Skipping the frame would leave gaps in their replies.
                raise
            header = len(frame).to_bytes(_HEADER_BYTES)
            if len(frame) < _LARGE_FRAME_BYTES:
                self._transport.write(header + frame)
            else:
                self._transport.writelines((header, frame))

    def _schedule_heartbeat(self) -> None:
        self._heartbeat = self._loop.call_later(HEARTBEAT_S, self._beat, context=contextvars.Context())

    def _beat(self) -> None:
        self.silent_beats += 1
        if self.silent_beats > self._max_silent_beats:
            self.close()
        else:
            self.send_heartbeat()
            self._schedule_heartbeat()

    def send_heartbeat(self) -> None:
        self.flush_soon()
