"""A real MCP server. Run as a program, it speaks stdio, or streamable HTTP on the port that it is given."""

import asyncio
import os
import sys
import threading
import time
from contextlib import contextmanager

import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

TIDES = {"Brest": "11:40", "Cork": "12:10"}


def harbour(log):
    server, boats = MCPServer("harbour", log_level="CRITICAL"), []

    @server.tool(annotations=ToolAnnotations(read_only_hint=True))
    async def tide(port: str, context: Context) -> str:
        """The time of high water."""
        log.append(port)
        if port not in TIDES:
            raise ToolError(f"No port {port} for {(context.headers or {}).get('authorization')}.")
        return TIDES[port]

    @server.tool()
    async def meet() -> str:
        """Returns only once a second call has come."""
        boats.append(asyncio.Event())
        await boats[-1].wait() if len(boats) % 2 else boats[-2].set()
        return "We met."

    @server.tool()
    async def drift() -> str:
        log.append("adrift")
        try:
            await asyncio.sleep(60)
        finally:
            log.append("cancelled")
        return "Ashore."

    @server.tool(structured_output=False)
    async def flood(size: int):
        return ["Flood" + "~ " * (size // 2) + "ebb", Image(data=b"png", format="png")]

    @server.tool()
    async def sink() -> str:
        os._exit(1)

    return server


@contextmanager
def serving(app, host="127.0.0.1"):
    """An ASGI application in a thread. Gives its URL."""
    server = uvicorn.Server(uvicorn.Config(app, host, 0, log_level="critical", timeout_graceful_shutdown=1))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    while not server.started:
        assert thread.is_alive()
        time.sleep(0.01)
    try:
        yield f"http://{host}:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


if __name__ == "__main__":
    if len(sys.argv) > 1:
        harbour([]).run("streamable-http", port=int(sys.argv[1]))
    else:
        harbour([]).run()
