"""Fetches pages and search results, with limits on size, redirects and addresses."""

import asyncio
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp
from mcp.server.mcpserver.exceptions import ToolError

from deployments.contracts.json_text import read_json
from serve_app.tools.bundled.browser.guard import Network, is_in_domains, may_connect

_HEADERS = {"user-agent": "Mozilla/5.0 (compatible; Baton)", "accept": "text/html,text/plain;q=0.9,*/*;q=0.5"}
_MAX_REDIRECTS = 10


@dataclass(frozen=True)
class Download:
    url: str
    content_type: str
    charset: str | None
    body: bytes
    is_cut: bool


@dataclass(frozen=True)
class Web:
    search_url: str
    allowed: Sequence[Network]
    max_bytes: int
    timeout_s: float

    async def fetch(self, url: str, domains: Sequence[str]) -> Download:
        refused: list[str] = []

        def guarded_socket(target: tuple[Any, ...]) -> socket.socket:
            """Check each address just before connecting, so that no DNS answer or redirect avoids the check."""
            family, kind, protocol, _, (host, *_) = target
            if not may_connect(host, self.allowed):
                refused.append(host)
                raise PermissionError
            return socket.socket(family, kind, protocol)

        async def check(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
            if not is_in_domains(request.url.host or "", domains):
                raise ToolError(f"Only these domains may be opened: {', '.join(domains)}.")
            return await send(request)

        if not url.lower().startswith(("http://", "https://")):
            raise ToolError("Only http and https URLs can be opened.")
        connector = aiohttp.TCPConnector(socket_factory=guarded_socket)
        try:
            async with aiohttp.ClientSession(connector=connector, headers=_HEADERS, middlewares=[check]) as session:
                return await self._download(session, url, "The page")
        except aiohttp.TooManyRedirects:
            raise ToolError(f"The page redirects more than {_MAX_REDIRECTS} times.") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if refused:
                raise ToolError("The page is at a private or local address, which may not be opened.") from None
            raise ToolError(f"The page could not be fetched ({type(error).__name__}).") from None

    async def search(self, query: str) -> list[dict[str, Any]]:
        """Query SearXNG. Its address is not checked, because the operator chose it and it may well be private."""
        url = self.search_url.rstrip("/").removesuffix("/search") + "/search"
        try:
            async with aiohttp.ClientSession(headers=_HEADERS | {"accept": "application/json"}) as session:
                found = await self._download(session, url, "The search engine", q=query, format="json")
            return [entry for entry in read_json(found.body)["results"] if isinstance(entry, dict)]
        except (aiohttp.ClientError, OSError):
            raise ToolError("The search engine could not be reached.") from None
        except (ValueError, LookupError, TypeError):
            raise ToolError("The search engine did not answer in SearXNG's JSON format.") from None

    async def _download(self, session: aiohttp.ClientSession, url: str, what: str, **query: str) -> Download:
        async with session.get(
            url, params=query, max_redirects=_MAX_REDIRECTS, max_field_size=2**16, max_line_size=2**16
        ) as response:
            if not response.ok:
                raise ToolError(f"{what} answered with HTTP {response.status}.")
            try:
                body = await response.content.readexactly(self.max_bytes + 1)  # Counted after decompression.
            except asyncio.IncompleteReadError as end:
                body = end.partial
            final = str(response.url.with_user(None).with_fragment(None))
            is_cut = len(body) > self.max_bytes
            kind = response.content_type if "content-type" in response.headers or b"\0" in body[:1000] else "text/html"
            return Download(final, kind, response.charset, body[: self.max_bytes], is_cut)
