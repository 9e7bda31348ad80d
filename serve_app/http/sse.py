"""Server-sent events. This is the only module that frames the APIs' events for a client."""

from collections.abc import Sequence

from starlette.responses import Response
from starlette.types import Scope, Send

from serve_app.events import ApiEvent, encode_json
from serve_app.http.sending import write_tracker

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_NAMED = b"event: %b\ndata: %b\n\n"
_UNNAMED = b"data: %b\n\n"
_DONE = _UNNAMED % b"[DONE]"


def frame(events: Sequence[ApiEvent]) -> bytes:
    frames = []
    for name, payload in events:
        data = payload if type(payload) is bytes else encode_json(payload)
        frames.append(_NAMED % (name, data) if name else _UNNAMED % data)
    return b"".join(frames)


def whole_stream(events: Sequence[ApiEvent]) -> Response:
    return Response(frame(events), media_type="text/event-stream")


class EventStream:
    """Sends one response as server-sent events."""

    def __init__(self, scope: Scope, send: Send) -> None:
        self._send = send
        self._tracker = write_tracker(scope)
        self._server_send = self._tracker.server_send

    async def start(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": list(_HEADERS)})

    async def send(self, events: Sequence[ApiEvent]) -> None:
        """This runs for every token, so it bypasses the middleware, which only needs a response's headers."""
        if len(events) == 1 and type((event := events[0])[1]) is bytes:  # One token: the same as `frame`, inlined.
            body = _NAMED % event if event[0] else _UNNAMED % event[1]
        else:
            body = frame(events)
        self._tracker.checks_in_write = 0
        await self._server_send({"type": "http.response.body", "body": body, "more_body": True})
        self._tracker.checks_in_write = None

    async def comment(self, text: bytes) -> None:
        await self._send({"type": "http.response.body", "body": b": %b\n\n" % text, "more_body": True})

    async def close(self, events: Sequence[ApiEvent], *, with_done: bool) -> None:
        """Sends the last events. `with_done` adds the `[DONE]` line that ends OpenAI's streams."""
        await self._send({"type": "http.response.body", "body": frame(events) + (_DONE if with_done else b"")})
