"""One response's connections to its tool servers. Nothing here raises: a failure becomes a result for the model."""

import asyncio
import contextvars
import hashlib
import logging
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from deployments.contracts.json_text import check_depth, read_json
from deployments.telemetry import metrics
from serve_app.tools import meta
from serve_app.tools.address import Address, SessionExpired, ToolFailed
from serve_app.tools.loop import LoopCall
from serve_app.tools.records import Failure, Listing, ResultWithImages, ToolResult, ToolSource
from serve_app.tools.registry import ServerRegistry, list_tools
from serve_app.tools.targets import ServerTool
from serve_app.tools.text import excerpt

if TYPE_CHECKING:
    from serve_app.tools.connection import Connection

logger = logging.getLogger("ray.serve")

MAX_CONCURRENT_CALLS = 16
_MAX_ERROR_CHARACTERS = 2000
_TIMED_OUT, _INVALID_PARAMS = -32001, -32602
_NO_CREDENTIALS = "The response moved to another replica, which lacks this server's credentials: they are never stored."


def interrupted(index: int) -> ToolResult:
    error = ToolFailed("The call was interrupted by the loss of a replica. It may or may not have had effect.")
    return ToolResult(index, str(error), error.failure)


def _arguments(target: ServerTool, text: str) -> dict[str, Any]:
    try:
        if not isinstance(arguments := read_json(text or "{}"), dict):
            raise ValueError("another value was given")
        check_depth(arguments)
    except ValueError as error:
        raise ToolFailed(
            f"The arguments must be a JSON object: {error}", Failure("protocol", _INVALID_PARAMS)
        ) from None
    if target.code_key is None:
        return arguments
    # The same fallback as in `RawInput.finish`.
    strings = [value for value in arguments.values() if isinstance(value, str)]
    return {target.code_key: arguments.get("code", strings[0] if len(strings) == 1 else None)}


class ToolSession:
    def __init__(
        self,
        registry: ServerRegistry,
        response_id: str,
        addresses: dict[str, Address],
        max_characters: int,
        keeps_images: bool = False,
    ) -> None:
        """`addresses` are keyed by label. Only the replica that read the request has them."""
        self._registry = registry
        self._addresses = dict(addresses)
        self._max_characters = max_characters
        self._keeps_images = keeps_images
        # The id is hashed, because a tool's server could use it to fetch the response.
        self._meta = {meta.RESPONSE: hashlib.sha256(response_id.encode()).hexdigest()[:32]}
        self._connections: dict[str, Connection] = {}
        self._cleanup_tools: dict[str, str] = {}
        self._slots = asyncio.Semaphore(MAX_CONCURRENT_CALLS)

    async def list(self, source: ToolSource) -> Listing:
        try:
            tools = await list_tools(self._connection(source))
        except ToolFailed as error:
            return Listing(source.label, [], self._error_text(source, str(error)))
        return Listing(source.label, [tool for tool in tools if source.allowed.matches(tool)], None, source.allowed)

    async def run(self, index: int, call: LoopCall, next_cursor: int) -> ToolResult:
        result = await self._run(index, call, next_cursor)
        kind = call.target.source.kind if call.target else "mcp"
        metrics.SERVER_TOOL_CALLS.labels(kind, "failed" if result.failure else "completed").inc()
        return result

    async def _run(self, index: int, call: LoopCall, next_cursor: int) -> ToolResult:
        if call.is_over_limit:
            return ToolResult(
                index, "The call was not run: `max_tool_calls` was reached.", Failure("protocol", _INVALID_PARAMS)
            )
        if (target := call.target) is None:
            return ToolResult(index, "The server does not offer this tool now.", Failure("protocol", _INVALID_PARAMS))
        source, timeout_s = target.source, self._registry.timeout_s
        try:
            arguments, extra = _arguments(target, call.arguments), source.meta | {meta.NEXT_CURSOR: next_cursor}
            async with self._slots, asyncio.timeout(timeout_s):
                call_with = target.listed.name, arguments, self._meta | extra, self._keeps_images
                try:
                    text, images, is_error, told = await self._connection(source).call(*call_with)
                except SessionExpired:  # The call had no effect, so it is safe to send it again in a new session.
                    text, images, is_error, told = await self._connection(source).call(*call_with)
        except TimeoutError:
            return ToolResult(
                index, f"The tool gave no result within {timeout_s:g} s.", Failure("protocol", _TIMED_OUT)
            )
        except ToolFailed as error:
            logger.info("A call to the MCP server %r failed: %s", source.label, error.failure)
            return ToolResult(index, self._error_text(source, str(error)), error.failure)
        if isinstance(cleanup_tool := told.get(meta.ON_END), str):
            self._cleanup_tools[source.label] = cleanup_tool
        if is_error:
            return ToolResult(index, self._error_text(source, text), Failure("tool"))
        text = excerpt(self._addresses[source.label].redact(text), self._max_characters)
        # A server must not have Baton fetch a URL that it passes off as base64.
        files = [image if image.startswith("data:") else f"data:;base64,{image}" for image in images]
        return ResultWithImages(index, text, None, files) if files else ToolResult(index, text)

    def close(self, has_ended: bool) -> None:
        """Closes the connections. If the response has ended, it first calls the tool that each server named in
        `ON_END`.

        A response that another replica continues skips those calls, so that the servers keep its state.
        """
        while self._connections:
            label, connection = self._connections.popitem()
            if has_ended and label in self._cleanup_tools and connection.is_open:
                leaving = self._clean_up(connection, self._cleanup_tools[label])
                self._registry.keep(asyncio.create_task(leaving, context=contextvars.Context()))
            else:
                connection.close()

    async def _clean_up(self, connection: "Connection", tool: str) -> None:
        try:
            with suppress(ToolFailed, TimeoutError):
                async with asyncio.timeout(5):
                    await connection.call(tool, {}, self._meta)
        finally:
            connection.close()

    def _connection(self, source: ToolSource) -> "Connection":
        label = source.label
        if label not in self._connections or not self._connections[label].is_open:
            if (address := self._addresses.get(label) or self._registry.address(source.server)) is None:
                raise ToolFailed(_NO_CREDENTIALS)
            self._addresses[label], self._connections[label] = address, self._registry.connect(address)
        return self._connections[label]

    def _error_text(self, source: ToolSource, text: str) -> str:
        address = self._addresses.get(source.label)
        return excerpt(address.redact(text) if address else text, min(_MAX_ERROR_CHARACTERS, self._max_characters))
