"""Responses over WebSocket. Each `response.create` goes through the whole application as a request of its own.

So keys, origins, limits, draining, logs and metrics apply to every turn exactly as they do over HTTP.
"""

import asyncio
import logging
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Annotated, Any

import msgspec
from starlette.types import Message, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from deployments.contracts.errors import BatonError, InvalidRequest
from serve_app.errors import RateLimited, SocketEnding
from serve_app.events import ApiEvent, encode_json
from serve_app.http import body
from serve_app.http.active_requests import BLOCKED_S, closing_event
from serve_app.http.openai_errors import error_body
from serve_app.http.sending import write_tracker
from serve_app.http.statuses import error_status

logger = logging.getLogger("ray.serve")

MAX_TURNS = 16
"""How many turns of one connection may run or wait at once."""
MAX_LANES = 32
"""How many lanes of one connection keep their last response."""
IDLE_S = 600.0
LIFETIME_S = 3000.0
"""HAProxy cuts a connection an hour after a reload, so one ends between two turns before that."""
CHECK_S = 10.0

_TURN = "baton.turn"
_INHERITED = ("asgi", "http_version", "root_path", "path", "raw_path", "query_string", "client", "server")
_OWN_HEADERS = (b"x-request-id", b"content-length")
_RESTARTING, _NORMAL = 1012, 1000


class _Head(msgspec.Struct):
    """What a client's event says about its handling. Decoding it skips the rest."""

    type: str
    stream_id: Annotated[str, msgspec.Meta(max_length=256)] | None = None
    previous_response_id: msgspec.Raw = msgspec.Raw(b"null")
    input: msgspec.Raw = msgspec.Raw(b"[]")


@dataclass(frozen=True)
class Turn:
    """A request that came over a WebSocket."""

    session: "Session"
    lane: str | None

    @property
    def socket_id(self) -> str:
        return self.session.id

    def hold(self, release: Callable[[], None]) -> None:
        """Calls `release` when the lane holds something else, or the connection ends."""
        held = self.session.held
        if self.lane in held or len(held) >= MAX_LANES:
            held.pop(self.lane if self.lane in held else next(iter(held)))()
        held[self.lane] = release

    async def send(self, payload: dict[str, Any] | bytes) -> None:
        data = payload if isinstance(payload, bytes) else encode_json(payload)
        if self.lane is not None:
            data = b'{"stream_id":%b,%b' % (encode_json(self.lane), data[1:])
        with suppress(WebSocketDisconnect, RuntimeError):  # The reader then cancels the turn.
            await self.session.socket.send_text(data.decode())

    async def refuse(self, error: BatonError) -> None:
        await self.send({"type": "error", "status": error_status(error), **error_body(error)})


def turn_of(scope: Scope) -> Turn | None:
    turn: Turn | None = scope.get(_TURN)
    return turn


class SocketStream:
    """Sends a response's events as one text message each. It stands in for `sse.EventStream`."""

    def __init__(self, scope: Scope, send: Send, turn: Turn) -> None:
        self._send = send
        self._tracker = write_tracker(scope)
        self._turn = turn

    async def start(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": []})

    async def send(self, events: Sequence[ApiEvent]) -> None:
        for _, payload in events:
            self._tracker.checks_in_write = 0
            await self._turn.send(payload)
        self._tracker.checks_in_write = None

    async def close(self, events: Sequence[ApiEvent], *, with_done: bool) -> None:
        await self.send(events)


class _Exchange:
    """The two ASGI channels of one turn. An error response becomes an `error` event."""

    def __init__(self, turn: Turn, raw: bytes) -> None:
        self._turn = turn
        self._raw = raw
        self._head: Message = {}

    async def receive(self) -> Message:
        raw, self._raw = self._raw, b""
        return {"type": "http.request", "body": raw}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._head = message
        elif self._head["status"] != 200:
            headers = {name.decode(): value.decode() for name, value in self._head["headers"] if b"retry" in name}
            error = msgspec.json.decode(message["body"])["error"] | {"headers": headers}
            await self._turn.send({"type": "error", "status": self._head["status"], "error": error, "headers": headers})


class Session:
    """One connection. The turns of a lane, which `stream_id` names, run in their order, and lanes run side by side."""

    def __init__(self, socket: WebSocket) -> None:
        self.id = uuid.uuid4().hex
        self.socket = socket
        self.held: dict[str | None, Callable[[], None]] = {}
        self._closing = closing_event(socket.scope)
        self._turns: dict[asyncio.Task[None], tuple[str | None, int]] = {}
        """With the lane and the size of each."""
        self._began = self._active_at = monotonic()
        self._is_ending = False

    async def run(self) -> None:
        await self.socket.accept()
        self._reading = asyncio.create_task(self._read())
        watching = asyncio.create_task(self._until_over())
        try:
            await asyncio.wait([self._reading, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (tasks := [self._reading, watching, *self._turns]):
                task.cancel()
            while self.held:
                self.held.popitem()[1]()
            await asyncio.gather(*tasks, return_exceptions=True)
        with suppress(WebSocketDisconnect, RuntimeError, TimeoutError):
            await asyncio.wait_for(self.socket.close(_RESTARTING if self._closing.is_set() else _NORMAL), CHECK_S)

    async def _until_over(self) -> None:
        while not self._closing.is_set() and (now := monotonic()) < self._began + LIFETIME_S:
            if not self._turns and now > self._active_at + IDLE_S:
                break
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), CHECK_S)
        self._is_ending = True
        if self._turns:
            await asyncio.wait(self._turns)

    async def _read(self) -> None:
        while (message := await self.socket.receive())["type"] == "websocket.receive":
            async with asyncio.timeout(BLOCKED_S):  # A client that reads no refusal is dropped.
                await self._take((message.get("text") or "").encode() or message.get("bytes") or b"")
            del message  # It holds a whole history.

    async def _take(self, raw: bytes) -> None:
        try:
            head = msgspec.json.decode(raw, type=_Head)
        except (ValueError, RecursionError) as error:
            await Turn(self, None).refuse(InvalidRequest(f"The message is not a JSON object with a `type`: {error}."))
            return
        turn = Turn(self, head.stream_id)
        if head.type == "response.steer":
            error_fields = {"type": "invalid_request_error", "code": "steering_not_supported"}
            refusal = error_fields | {"message": "Steering is not supported. Send the input with the next turn."}
            steer = {"input": head.input, "previous_response_id": head.previous_response_id}
            await turn.send({"type": "response.steer.failed", "sequence_number": 0, "error": refusal, "steer": steer})
        elif head.type == "response.create":
            await self._begin(turn, raw)
        elif head.type != "response.processed":  # Codex's receipt for a response.
            await turn.refuse(InvalidRequest(f"The event {head.type[:50]!r} is not supported.", "type"))

    async def _begin(self, turn: Turn, raw: bytes) -> None:
        waiting = sum(size for _, size in self._turns.values())
        if self._is_ending:
            await turn.refuse(SocketEnding("This connection is about to close. Open another one to go on."))
        elif len(self._turns) >= MAX_TURNS or (waiting and waiting + len(raw) > body.MAX_BODY_BYTES):
            limits = f"{MAX_TURNS} turns at once, of {body.MAX_BODY_BYTES // 2**20} MiB in all"
            await turn.refuse(RateLimited(f"A connection may have {limits}."))
        else:
            earlier = [task for task, (lane, _) in self._turns.items() if lane == turn.lane]
            task = asyncio.create_task(self._answer(turn, _Exchange(turn, raw), earlier))
            self._turns[task] = turn.lane, len(raw)
            task.add_done_callback(self._end)

    def _end(self, task: "asyncio.Task[None]") -> None:
        del self._turns[task]
        self._active_at = monotonic()
        if task.cancelled():  # The client has stopped reading.
            self._reading.cancel()

    async def _answer(self, turn: Turn, exchange: _Exchange, earlier: "list[asyncio.Task[None]]") -> None:
        if earlier:
            await asyncio.wait(earlier)
            earlier.clear()
        own = self.socket.scope
        scope = {key: own[key] for key in _INHERITED if key in own} | {"type": "http", "method": "POST", _TURN: turn}
        scope["headers"] = [(name, value) for name, value in own["headers"] if name not in _OWN_HEADERS]
        try:
            await own["app"](scope, exchange.receive, exchange.send)
        except Exception:  # The client has been told.
            logger.exception("A request failed.")
