"""The middleware that gives each request its log line, its metrics and its span."""

import uuid

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.http.headers import header
from serve_app.http.inner import ENTRY, batch_line_in
from serve_app.http.paths import GENERATING_APIS, route_path
from serve_app.telemetry.request_log import UPGRADED, Destination, Line, logging_as


def log_requests(app: ASGIApp, destination: Destination) -> ASGIApp:
    async def logged(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or (path := route_path(scope)) in ("/health", "/ping", "/metrics"):
            await app(scope, receive, send)
            return
        # Serve generates an id unless the client sent one, and returns it as `x-request-id`.
        given = header(scope, b"x-request-id") or uuid.uuid4().hex
        line = Line(id=given[:200], method=scope.get("method", "GET"), path=scope["path"][:200])
        if batch_line := batch_line_in(scope):
            line.batch = batch_line.batch_id
        parent = {
            name.decode(): value[:512]
            for name in (b"traceparent", b"tracestate")
            if (value := header(scope, name)) is not None
        }

        async def watch(message: Message) -> None:
            if message["type"].endswith("http.response.start"):  # The suffix also matches a refused WebSocket.
                line.status = message["status"]
                # Anthropic's SDKs read the id from this header.
                message["headers"] = [*message["headers"], (b"request-id", line.id.encode("latin-1"))]
            elif message["type"] == "websocket.accept":
                line.status = UPGRADED
            await send(message)

        with logging_as(line, GENERATING_APIS.get(path, "other"), parent, destination) as scope[ENTRY]:
            await app(scope, receive, watch)

    return logged
