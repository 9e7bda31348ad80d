"""Requests that pass through the whole application without a connection: calls on a handle, and the lines of batches.

So keys, hooks, limits, logs and metrics apply to them exactly as they do over HTTP.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from typing import Any, NamedTuple

import msgspec
from starlette.types import ASGIApp, Message, Scope

from deployments.contracts.errors import BatonError
from serve_app.settings.sharing import KeyPolicy
from serve_app.telemetry.request_log import UNKNOWN_FAULT, Entry

logger = logging.getLogger("ray.serve")

ENTRY = "baton.entry"
OVERRIDES = "baton.overrides"
"""In a scope: fields that replace the body's own."""
_BATCH_LINE = "baton.batch_line"


class BatchLine(NamedTuple):
    batch_id: str
    owner: str
    limits: KeyPolicy | None


def batch_line_in(scope: Scope) -> BatchLine | None:
    return scope.get(_BATCH_LINE)


class InnerRequest:
    def __init__(
        self, app: ASGIApp, path: str, body: bytes, headers: Mapping[str, str], line: BatchLine | None = None
    ) -> None:
        self.status = 500
        self._app = app
        self._body = body
        self._chunks: asyncio.Queue[bytes | None] = asyncio.Queue()
        given = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        self._scope: Scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": given}
        self._scope[_BATCH_LINE] = line

    @property
    def entry(self) -> Entry | None:
        return self._scope.get(ENTRY)

    @property
    def failure(self) -> BatonError:
        return (self.entry and self.entry.failure) or BatonError(UNKNOWN_FAULT)

    async def whole(self, **overrides: Any) -> bytes:
        """The body of the reply, which is never a stream. See `status`."""
        self._scope[OVERRIDES] = {"stream": False} | overrides
        await self._run()
        return b"".join(iter(self._chunks.get_nowait, None))

    async def events(self) -> AsyncIterator[Any]:
        """The stream's events. An error is raised instead of being one of them."""
        running = asyncio.create_task(self._run())
        try:
            while (chunk := await self._chunks.get()) is not None and self.status == 200:
                for data in (line[6:] for line in chunk.split(b"\n") if line.startswith(b"data: {")):
                    if "error" not in (event := msgspec.json.decode(data)):
                        yield event
                    elif not (self.entry and self.entry.failure):  # A background run's, from another request.
                        raise BatonError(event["error"]["message"])
            await running
            if self.status != 200 or (self.entry and self.entry.failure):
                raise self.failure
        finally:
            running.cancel()

    async def _run(self) -> None:
        try:
            await self._app(self._scope, self._receive, self._send)
        except Exception:  # The reply says so.
            logger.exception("A request failed.")
        finally:
            self._chunks.put_nowait(None)

    async def _receive(self) -> Message:
        body, self._body = self._body, b""
        return {"type": "http.request", "body": body}

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
        elif body := message.get("body"):
            self._chunks.put_nowait(bytes(body))
