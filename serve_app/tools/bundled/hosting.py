"""What the bundled MCP servers share: freeing a response's state when it ends, the bearer key, and serving HTTP."""

import asyncio
import hmac
import socket
from collections.abc import Callable
from typing import Any

import uvicorn
from mcp import types
from mcp.server.mcpserver import Context, MCPServer
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from serve_app.tools import meta
from serve_app.tools.bundled.states import States

IDLE_S = 900
_END = "end_response"


def meta_value(context: Context[Any, Any], key: str) -> Any:
    """The value that Baton sent under `key` in the call's `_meta`, if any."""
    return dict(context.request_context.meta or {}).get(key)


def response_of(context: Context[Any, Any]) -> str | None:
    return str(key) if (key := meta_value(context, meta.RESPONSE)) else None


def tool_result(text: str, is_error: bool = False) -> types.CallToolResult:
    """A text result, which also names the tool that Baton should call when the response ends."""
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=is_error, _meta={meta.ON_END: _END})


class StatefulServer(MCPServer):
    def __init__(self, name: str, states: States[Any]) -> None:
        super().__init__(name, log_level="WARNING")
        self.states = states

        @self.tool(_END)
        async def end(context: Context[Any, Any]) -> None:
            states.end(response_of(context))

    async def list_tools(self) -> list[types.Tool]:
        """Hide the tool that ends a response, which is for Baton to call and not for models."""
        return [tool for tool in await super().list_tools() if tool.name != _END]


def _with_key(app: ASGIApp, key: str) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("authorization", "").encode() if scope["type"] == "http" else None
        is_allowed = given is None or hmac.compare_digest(given, f"Bearer {key}".encode())
        await (app if is_allowed else PlainTextResponse("A key is required.", 401))(scope, receive, send)

    return guarded


async def host(server: MCPServer, listener: socket.socket, key: str, on_ready: Callable[[], None]) -> None:
    # On loopback the SDK also refuses foreign `Host` and `Origin` headers.
    app = server.streamable_http_app(host=listener.getsockname()[0])
    config = uvicorn.Config(_with_key(app, key) if key else app, log_level="warning", timeout_graceful_shutdown=2)
    asyncio.get_running_loop().call_soon(on_ready)
    await uvicorn.Server(config).serve([listener])
