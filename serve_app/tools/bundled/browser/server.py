"""The browser's MCP server, with the tools `search`, `open` and `find`."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import Any

from anyio import to_process
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, ToolAnnotations

from serve_app.tools import meta
from serve_app.tools.bundled.browser.extract import extract
from serve_app.tools.bundled.browser.page import WebPage, host_of, results_page
from serve_app.tools.bundled.browser.web import Web
from serve_app.tools.bundled.hosting import IDLE_S, StatefulServer, meta_value, response_of, tool_result
from serve_app.tools.bundled.states import States
from serve_app.web.guard import is_in_domains

_MAX_RESPONSES = 500
_MAX_VIEWS = 50
_TEXT = re.compile(r"^text/|[/+-](json|xml|javascript|yaml)$")
_HOW_TO_CITE = "Each result begins with its `[cursor]`. Cite it as 【cursor†Lfirst-Llast】, such as 【6†L9-L11】."

View = tuple[WebPage, int, int]
"""A page, its first line to show, and how many."""


class BrowsingHistory:
    """The pages that one response has seen. Each view gets a number, its cursor, by which the model refers to it."""

    def __init__(self) -> None:
        self._pages: dict[int, WebPage] = {}

    @property
    def is_empty(self) -> bool:
        return not self._pages

    def page(self, cursor: int) -> WebPage:
        if (page := self._pages.get(max(self._pages, default=0) if cursor < 0 else cursor)) is None:
            what = "No page is" if cursor < 0 else f"The page [{cursor}] is not"
            raise ToolError(f"{what} open. Search, or open a URL.")
        return page

    def show(self, view: View, lowest_cursor: int) -> str:
        page, first, count = view
        if first >= len(page.lines):
            raise ToolError(f"The page ends at line {len(page.lines) - 1}.")
        cursor = max(max(self._pages, default=-1) + 1, lowest_cursor)
        self._pages[cursor] = page
        if len(self._pages) > _MAX_VIEWS:
            del self._pages[min(self._pages)]
        return page.view(cursor, max(first, 0), count)

    def close(self) -> None:
        self._pages.clear()


async def _load(web: Web, url: str, domains: list[str], as_source: bool) -> WebPage:
    download = await web.fetch(url, domains)
    if not _TEXT.search(download.content_type):
        raise ToolError(f"The page is {download.content_type[:60]}, and only text can be read.")
    return await to_process.run_sync(extract, download, as_source, cancellable=True)


def _destination(history: BrowsingHistory, link: int | str, cursor: int) -> str | tuple[WebPage, int]:
    if isinstance(link, str) and not re.fullmatch(r"-?[0-9]{1,9}", link):
        return link.strip()
    page = history.page(cursor)
    if int(link) >= len(page.links):
        raise ToolError(f"The page has no link {link}.")
    return (page, 0) if int(link) < 0 else page.links[int(link)]


def browser_server(web: Web) -> StatefulServer:
    states = States(BrowsingHistory, _MAX_RESPONSES, IDLE_S)
    server = StatefulServer("baton-browser", states)
    reads = ToolAnnotations(read_only_hint=True)

    async def show(
        context: Context[Any, Any], look: Callable[[BrowsingHistory, list[str]], Awaitable[View]]
    ) -> CallToolResult:
        try:
            async with states.use(response_of(context)) as history, asyncio.timeout(web.timeout_s):
                view = await look(history, meta_value(context, meta.ALLOWED_DOMAINS) or [])
                return tool_result(history.show(view, meta_value(context, meta.NEXT_CURSOR) or 0))
        except TimeoutError:
            return tool_result(f"It took longer than {web.timeout_s:g} s.", is_error=True)
        except ToolError as error:
            return tool_result(str(error), is_error=True)

    @server.tool(description=f"Searches the web, and shows the first `topn` results. {_HOW_TO_CITE}", annotations=reads)
    async def search(context: Context[Any, Any], query: str, topn: int = 10) -> CallToolResult:
        async def look(_: BrowsingHistory, domains: list[str]) -> View:
            found = await web.search(f"{query} site:{domains[0]}" if len(domains) == 1 else query)
            results = [entry for entry in found if (host := host_of(entry.get("url"))) and is_in_domains(host, domains)]
            page = results_page(query, results[: min(max(topn, 1), 25)])
            return page, 0, len(page.lines)

        return await show(context, look)

    @server.tool(
        "open",
        description="Opens `id`, which is a URL or the number of a link 【id†…】 on the page `cursor` (default: the "
        "latest), and shows `num_lines` lines from line `loc`. Without `id` it scrolls that page.",
        annotations=reads,
    )
    async def open_page(
        context: Context[Any, Any],
        id: int | str = -1,
        cursor: int = -1,
        loc: int = -1,
        num_lines: int = -1,
        view_source: bool = False,
    ) -> CallToolResult:
        async def look(history: BrowsingHistory, domains: list[str]) -> View:
            where = _destination(history, id, cursor)
            if isinstance(where, tuple) and not (view_source and where[0].url):
                return where[0], where[1] - 4 if loc < 0 else loc, num_lines
            return (
                await _load(web, where if isinstance(where, str) else where[0].url, domains, view_source),
                loc,
                num_lines,
            )

        return await show(context, look)

    @server.tool(description="Finds `pattern` in the page `cursor` (default: the latest).", annotations=reads)
    async def find(context: Context[Any, Any], pattern: str, cursor: int = -1) -> CallToolResult:
        async def look(history: BrowsingHistory, _: list[str]) -> View:
            return (history.page(cursor).source or history.page(cursor)).matches(pattern), 0, -1

        return await show(context, look)

    return server
