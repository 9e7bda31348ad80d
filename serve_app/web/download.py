"""Downloads a URL, with limits on size, redirects and addresses. The caller limits the time."""

import asyncio
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp

from serve_app.web.guard import Network, is_in_domains, may_connect

USER_AGENT = {"user-agent": "Mozilla/5.0 (compatible; Baton)"}
_MAX_REDIRECTS = 10


class DownloadFailed(Exception):
    """The message is worded to follow "it". It never quotes the URL, which may hold a credential."""


class OutsideDomains(DownloadFailed):
    pass


@dataclass(frozen=True)
class Download:
    url: str
    content_type: str
    charset: str | None
    body: bytes
    is_cut: bool


async def guarded_download(
    url: str, accept: str, max_bytes: int, allowed: Sequence[Network], domains: Sequence[str]
) -> Download:
    """It connects only to public addresses and the `allowed` networks, and if `domains` are given, only to those."""
    refused: list[str] = []

    def guarded_socket(target: tuple[Any, ...]) -> socket.socket:
        """Check each address just before connecting, so that no DNS answer or redirect avoids the check."""
        family, kind, protocol, _, (host, *_) = target
        if not may_connect(host, allowed):
            refused.append(host)
            raise PermissionError
        return socket.socket(family, kind, protocol)

    async def check(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
        if not is_in_domains(request.url.host or "", domains):
            raise OutsideDomains("is on a domain that this server does not allow")
        return await send(request)

    connector, headers = aiohttp.TCPConnector(socket_factory=guarded_socket), USER_AGENT | {"accept": accept}
    try:
        async with aiohttp.ClientSession(connector=connector, headers=headers, middlewares=[check]) as session:
            return await download(session, url, max_bytes)
    except aiohttp.TooManyRedirects:
        raise DownloadFailed(f"redirects more than {_MAX_REDIRECTS} times") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        if refused:
            raise DownloadFailed("is at a private or local address, which may not be opened") from None
        raise DownloadFailed(f"could not be fetched ({type(error).__name__})") from None


async def download(session: aiohttp.ClientSession, url: str, max_bytes: int, **query: str) -> Download:
    async with session.get(
        url, params=query, max_redirects=_MAX_REDIRECTS, max_field_size=2**16, max_line_size=2**16
    ) as response:
        if not response.ok:
            raise DownloadFailed(f"answered with HTTP {response.status}")
        try:
            body = await response.content.readexactly(max_bytes + 1)  # Counted after decompression.
        except asyncio.IncompleteReadError as end:
            body = end.partial
        final = str(response.url.with_user(None).with_fragment(None))
        kind = response.content_type if "content-type" in response.headers or b"\0" in body[:1000] else "text/html"
        return Download(final, kind, response.charset, body[:max_bytes], len(body) > max_bytes)
