"""A connection to an MCP server. The SDK is slow to import, so this module is imported only if there are servers."""

import asyncio
import contextvars
import logging
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from functools import cache
from typing import Any, TypeVar, cast

import httpx2
import mcp
import msgspec
from mcp import types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError

from deployments.contracts.json_text import check_depth, read_json
from deployments.contracts.media import media_notice
from serve_app.tools.address import Address, SessionExpired, ToolFailed
from serve_app.tools.records import Failure, ListedTool

Reply = TypeVar("Reply")

MAX_MESSAGE_BYTES = 16 * 2**20
MAX_TOOLS = 1000

# These libraries log URLs and servers' messages, either of which can hold a credential.
for _name in ("mcp", "httpx2", "httpcore2"):
    logging.getLogger(_name).setLevel(logging.CRITICAL)

_ERROR_STATUSES: contextvars.ContextVar[list[int]] = contextvars.ContextVar("refusals")
"""Collects the HTTP error statuses of one MCP request. The SDK sends each message in its sender's context."""

_ssl_context = cache(httpx2.create_ssl_context)


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > MAX_MESSAGE_BYTES:
                raise httpx2.ReadError("The message is too large.")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


_AN_IMAGE = "[An image]"


def _image(block: types.ContentBlock) -> str | None:
    inner = block.resource if isinstance(block, types.EmbeddedResource) else block
    if isinstance(inner, types.BlobResourceContents) and (inner.mime_type or "").startswith("image/"):
        return inner.blob
    return inner.data if isinstance(inner, types.ImageContent) else None


def _text(block: types.ContentBlock) -> str:
    if isinstance(block, types.ResourceLink):
        return f"{block.name}: {block.uri}"
    inner = block.resource if isinstance(block, types.EmbeddedResource) else block
    if isinstance(inner, types.TextContent | types.TextResourceContents):
        return inner.text
    return media_notice(block.type if inner is block else "file")


def _repeats(structured: Any, blocks: Sequence[types.ContentBlock]) -> bool:
    """Whether a result's text already says what its structured content does, as most servers make it."""
    texts = [block.text for block in blocks if isinstance(block, types.TextContent)]
    values = []
    for text in texts:
        try:
            values.append(read_json(text))
        except ValueError:
            values.append(text)
    forms = [*texts, *values, texts, values]
    # The Python SDK wraps a value that is not an object.
    return bool(texts) and any(structured in (form, {"result": form}) for form in forms)


async def _with_object_schemas(context: Any, call_next: Callable[[Any], Awaitable[Any]]) -> Any:
    """The SDK refuses a whole listing for one `inputSchema` without a `type`, such as the valid `{}`."""
    result = await call_next(context)
    tools = result.get("tools") if context.method == "tools/list" and isinstance(result, dict) else None
    for tool in tools if isinstance(tools, list) else ():
        if isinstance(tool, dict) and isinstance(schema := tool.get("inputSchema") or {}, dict):
            tool["inputSchema"] = {"type": "object"} | schema
    return result


def _failed(error_statuses: list[int], message: str) -> ToolFailed:
    if error_statuses:
        return ToolFailed(
            f"The tool's server answered with HTTP {error_statuses[-1]}.", Failure("http", error_statuses[-1])
        )
    return ToolFailed(message)


class Connection:
    """One MCP client session.

    The SDK's context managers must be exited by the task that entered them, so one task holds them until `close`.
    """

    def __init__(self, address: Address) -> None:
        self._address = address
        self._client: asyncio.Future[mcp.Client] = asyncio.Future()
        self._closing = asyncio.Event()
        self._error_statuses: list[int] = []
        self._pending_requests = 0
        self._is_broken = False
        self.holder = asyncio.create_task(self._hold(), context=contextvars.Context())

    @property
    def is_open(self) -> bool:
        return not (self.holder.done() or self._closing.is_set() or self._is_broken)

    def close(self) -> None:
        self._closing.set()
        if not self._client.done():
            self.holder.cancel()

    async def list_tools(self) -> list[ListedTool]:
        tools: list[ListedTool] = []
        cursor = None
        while True:
            page = await self._request(lambda client, cursor=cursor: client.list_tools(cursor=cursor))  # type: ignore[misc]
            for tool in page.tools:
                hints = tool.annotations.model_dump(by_alias=True, exclude_none=True) if tool.annotations else None
                tools.append(ListedTool(tool.name, tool.input_schema, tool.description, hints))
            if len(tools) > MAX_TOOLS:
                raise ToolFailed(f"The server lists more than {MAX_TOOLS} tools.")
            if not (cursor := page.next_cursor):
                break
        try:
            check_depth([tool.input_schema for tool in tools])
        except ValueError as error:
            raise ToolFailed(f"A tool's schema is {error}.") from None
        return tools

    async def call(
        self, name: str, arguments: dict[str, Any], meta: dict[str, Any], keeps_images: bool = False
    ) -> tuple[str, list[str], bool, dict[str, Any]]:
        """Calls a tool. Returns the result's text, its images in base64, whether it is an error, and its `_meta`."""
        result = await self._request(lambda client: client.call_tool(name, arguments, meta=cast(Any, meta)))
        images = [_image(block) if keeps_images and not result.is_error else None for block in result.content]
        text = "\n".join(
            _AN_IMAGE if image else _text(block) for block, image in zip(result.content, images, strict=True)
        )
        if (structured := result.structured_content) is not None and not _repeats(structured, result.content):
            text = "\n".join(filter(None, [text, msgspec.json.encode(structured).decode()]))
        return text, list(filter(None, images)), result.is_error, result.meta or {}

    async def _request(self, request: Callable[[mcp.Client], Awaitable[Reply]]) -> Reply:
        either: list[asyncio.Future[Any]] = [self._client, self.holder]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not self._client.done():
            raise _failed(self._error_statuses, "The tool's server could not be reached.")
        token = _ERROR_STATUSES.set(error_statuses := list[int]())
        self._pending_requests += 1
        try:
            return await request(self._client.result())
        except Exception as error:
            if isinstance(error, mcp.SessionNotFoundError):
                self._is_broken = True
                raise SessionExpired("The tool's server has ended the session.", Failure("http", 404)) from None
            if isinstance(error, mcp.MCPError) and not isinstance(error, ConnectionClosedError) and not error_statuses:
                raise ToolFailed(error.message, Failure("protocol", error.code)) from None
            self._is_broken = True
            lost = (
                "The tool's server went away, or its answer was too large or unreadable. The call may have had effect."
            )
            raise _failed(error_statuses, lost) from None
        finally:
            _ERROR_STATUSES.reset(token)
            self._pending_requests -= 1
            if self._is_broken and not self._pending_requests:  # Parallel calls may still succeed.
                self.close()

    async def _hold(self) -> None:
        _ERROR_STATUSES.set(self._error_statuses)
        try:
            async with AsyncExitStack() as stack:
                client = mcp.Client(
                    await self._transport(stack),
                    validate_tool_results=False,
                    cache=None,
                    middleware=[_with_object_schemas],
                )
                self._client.set_result(await stack.enter_async_context(client))
                await self._closing.wait()
        except Exception:  # A request that waits for this connection reports the failure.
            pass

    async def _transport(self, stack: AsyncExitStack) -> Any:
        address = self._address
        if address.command:
            program, *arguments = address.command
            parameters = mcp.StdioServerParameters(command=program, args=arguments, env=address.env)
            return mcp.stdio_client(parameters, errlog=sys.__stderr__ or sys.stderr)
        if address.is_sse:
            return sse_client(address.url, httpx_client_factory=self._http, max_sse_event_size=MAX_MESSAGE_BYTES)
        http = await stack.enter_async_context(self._http())
        return streamable_http_client(
            address.url, http_client=http, max_sse_event_size=MAX_MESSAGE_BYTES, keep_open_on_network_error=True
        )

    def _http(self, *_: Any, **__: Any) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers=self._address.headers | {"accept-encoding": "identity"},
            timeout=httpx2.Timeout(30, read=None),
            verify=_ssl_context(),
            event_hooks={"response": [self._watch]},
        )

    async def _watch(self, response: httpx2.Response) -> None:
        """Limits a response's size and records its HTTP status.

        The SDK limits only event streams, and hides statuses.
        """
        if response.headers.get("content-encoding", "identity") != "identity":
            raise httpx2.ReadError("A compressed message cannot be bounded.")
        if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
            response.stream = _Bounded(cast(httpx2.AsyncByteStream, response.stream))
        is_message = response.request.method == "POST" or self._address.is_sse
        if is_message and (response.status_code in (401, 403, 404, 429) or response.is_server_error):
            _ERROR_STATUSES.get([]).append(response.status_code)
