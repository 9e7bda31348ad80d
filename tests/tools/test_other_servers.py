"""MCP servers that the Python SDK did not build."""

import json

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tests.support.harbour import serving
from tests.tools.test_loop import ask, calls


@pytest.fixture
def server():
    """It forgets its first session at the first call."""
    sessions, ran = [], []

    async def answer(http):
        message, session = await http.json(), http.headers.get("mcp-session-id")
        method, headers = message["method"], {}
        if method == "initialize":
            sessions.append(str(len(sessions)))
            headers, about = {"mcp-session-id": sessions[-1]}, {"name": "other", "version": "1"}
            result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}
        elif method == "tools/list":
            result = {"tools": [{"name": "tide", "inputSchema": {}}], "nextCursor": ""}
        elif method == "tools/call" and session != "0":
            ran.append(session)
            result = {"content": [{"type": "text", "text": "Found."}], "structuredContent": {"high": "12:10"}}
        else:
            return Response(status_code=404 if "id" in message else 202)
        return JSONResponse({"jsonrpc": "2.0", "id": message["id"], "result": result}, headers=headers)

    with serving(Starlette(routes=[Route("/mcp", answer, methods=["POST"])])) as url:
        yield f"{url}/mcp", ran


async def test_an_empty_schema_and_cursor_an_expired_session_and_structured_content(replica, server):
    url, ran = server
    response = await ask(await replica(server={"url": url}), "Brest?")
    assert [tool["name"] for tool in response["output"][0]["tools"]] == ["tide"]
    text, structured = calls(response)[0]["output"].split("\n")
    assert (text, json.loads(structured), ran) == ("Found.", {"high": "12:10"}, ["1"])
