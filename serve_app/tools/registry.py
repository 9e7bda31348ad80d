"""The MCP servers that a request may use: those that the operator configured, and those on the allow-list."""

import asyncio
import logging
import re
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING
from urllib.parse import unquote

from deployments.contracts.errors import InvalidRequest
from serve_app.errors import NotPermitted
from serve_app.settings.application import Settings, checked
from serve_app.settings.tools import ServerSettings, split_url
from serve_app.tools.address import Address, ToolFailed
from serve_app.tools.records import ListedTool, LoopLimits

if TYPE_CHECKING:
    from serve_app.tools.connection import Connection

logger = logging.getLogger("ray.serve")

LIST_TIMEOUT_S = 20
RELIST_S = 60
"""How long a built-in tool's listing is kept."""
RETRY_S = 5
_BUILT_IN_TIMEOUT_S = 5


def is_under(url: str, prefix: str) -> bool:
    given, allowed = split_url(url), split_url(prefix)
    origins = {(u.scheme, u.hostname, u.port or (443 if u.scheme == "https" else 80)) for u in (given, allowed)}
    climbs = re.search(r"(^|/)\.\.|\\|%", unquote(given.path))
    is_plain = not climbs and not re.search(r"[@\\]", given.netloc)
    return len(origins) == 1 and is_plain and f"{given.path}/".startswith(allowed.path.rstrip("/") + "/")


async def list_tools(connection: "Connection") -> list[ListedTool]:
    try:
        async with asyncio.timeout(LIST_TIMEOUT_S):
            return await connection.list_tools()
    except TimeoutError:
        raise ToolFailed(f"The server did not list its tools within {LIST_TIMEOUT_S} s.") from None


class ServerRegistry:
    def __init__(self, settings: Settings, may_use: Callable[[str], bool] = lambda _: True) -> None:
        """`may_use` says whether the current request's key may use a label or an entry of `mcp_allowed_urls`."""
        self._may_use = may_use
        self._built_in = {kind: label for label, server in settings.mcp_servers.items() for kind in server.serves}
        self.timeout_s = settings.tool_timeout_s
        self._settings = settings
        self._servers: dict[str, Address] = {}
        for label, given in settings.mcp_servers.items():
            server = checked(ServerSettings, given.expanded(label), under=("mcp_servers", label))
            self._servers[label] = Address(
                server.url or "", server.transport, server.headers, server.command, server.env
            )
        self._listings: dict[str, list[ListedTool]] = {}
        self._due: dict[str, float] = {}
        self._relisting: dict[str, asyncio.Task[None]] = {}
        self.tasks: set[asyncio.Task[None]] = set()
        """The tasks that hold connections open, and the clean-up calls that run before they close."""
        if self._servers or settings.mcp_allowed_urls:
            import serve_app.tools.connection  # noqa: F401 (it takes a second, which no request should wait for)

    @property
    def built_in(self) -> dict[str, str]:
        """The label of the server for each hosted tool. Agents declare these unasked, so a forbidden one is absent."""
        return {kind: label for kind, label in self._built_in.items() if self._may_use(label)}

    def limits(self, calls: int | None, window: int) -> LoopLimits:
        # A result with as many characters as the window has tokens fills about a quarter of the window.
        return LoopLimits(self._settings.max_tool_rounds, calls, min(self._settings.max_tool_output, window))

    def find(self, label: str, url: str | None, headers: dict[str, str], param: str) -> tuple[str | None, Address]:
        """Resolves a request's `mcp` tool, and returns a name for the server and its address.

        Any replica can resolve the name again with `address`. It is None if only the request knew the URL or a header.
        """
        name = next((name for name, known in self._servers.items() if known.url == url), None) if url else label
        if url and label in self._servers and self._servers[label].url == url:
            name = label
        forbidden = NotPermitted(f"This key may not use the server of `{param}`.", param)
        if name in self._servers:
            if not self._may_use(name):
                raise forbidden
            address = self._servers[name]
            if headers and address.command:
                raise InvalidRequest(f"`{param}` names a server that takes no headers.", f"{param}.headers")
            return None if headers else name, replace(address, headers=headers | address.headers)
        if not url:
            raise InvalidRequest(f"No MCP server is configured as {label[:100]!r}.", f"{param}.server_label")
        if not (prefixes := [prefix for prefix in self._settings.mcp_allowed_urls if is_under(url, prefix)]):
            message = f"`{param}.server_url` is not among this server's `mcp_servers` or `mcp_allowed_urls`."
            raise InvalidRequest(message, f"{param}.server_url")
        if not any(map(self._may_use, prefixes)):
            raise forbidden
        return url if url in self._settings.mcp_allowed_urls and not headers else None, Address(url, headers=headers)

    def address(self, name: str | None) -> Address | None:
        return Address(name) if name in self._settings.mcp_allowed_urls else self._servers.get(name or "")

    def connect(self, address: Address) -> "Connection":
        from serve_app.tools.connection import Connection

        connection = Connection(address)
        self.keep(connection.holder)
        return connection

    def keep(self, task: asyncio.Task[None]) -> None:
        self.tasks.add(task)
        task.add_done_callback(self.tasks.remove)

    async def built_in_tools(self, label: str) -> list[ListedTool]:
        """Returns a built-in server's latest successful listing, and refreshes it in the background when it is due.

        Agents declare these tools in every request, so a request waits only while there is no listing at all.
        """
        is_first = label not in self._due
        if label not in self._relisting and time.monotonic() >= self._due.get(label, 0):
            self._relisting[label] = asyncio.create_task(self._relist(label))
        if label in self._relisting and label not in self._listings:
            await asyncio.wait([self._relisting[label]], timeout=_BUILT_IN_TIMEOUT_S if is_first else 0.5)
        return self._listings.get(label, [])

    async def close(self) -> None:
        for task in self._relisting.values():
            task.cancel()
        if self.tasks:
            await asyncio.wait(self.tasks, timeout=5)

    async def _relist(self, label: str) -> None:
        address = self._servers[label]
        connection, wait_s = self.connect(address), RETRY_S
        try:
            self._listings[label], wait_s = await list_tools(connection), RELIST_S
        except ToolFailed as error:
            logger.warning("The MCP server %r did not list its tools: %r", label, address.redact(str(error))[:300])
        finally:
            connection.close()
            self._due[label] = time.monotonic() + wait_s
            del self._relisting[label]
