"""Fetches pages and search results, and words what went wrong for the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp
from mcp.server.mcpserver.exceptions import ToolError

from deployments.contracts.json_text import read_json
from serve_app.web.download import USER_AGENT, Download, DownloadFailed, OutsideDomains, download, guarded_download
from serve_app.web.guard import Network

_PAGES = "text/html,text/plain;q=0.9,*/*;q=0.5"


@dataclass(frozen=True)
class Web:
    search_url: str
    allowed: Sequence[Network]
    max_bytes: int
    timeout_s: float

    async def fetch(self, url: str, domains: Sequence[str]) -> Download:
        if not url.lower().startswith(("http://", "https://")):
            raise ToolError("Only http and https URLs can be opened.")
        try:
            return await guarded_download(url, _PAGES, self.max_bytes, self.allowed, domains)
        except OutsideDomains:
            raise ToolError(f"Only these domains may be opened: {', '.join(domains)}.") from None
        except DownloadFailed as error:
            raise ToolError(f"The page {error}.") from None

    async def search(self, query: str) -> list[dict[str, Any]]:
        """Query SearXNG. Its address is not checked, because the operator chose it and it may well be private."""
        url = self.search_url.rstrip("/").removesuffix("/search") + "/search"
        try:
            async with aiohttp.ClientSession(headers=USER_AGENT | {"accept": "application/json"}) as session:
                found = await download(session, url, self.max_bytes, q=query, format="json")
            return [entry for entry in read_json(found.body)["results"] if isinstance(entry, dict)]
        except DownloadFailed as error:
            raise ToolError(f"The search engine {error}.") from None
        except (aiohttp.ClientError, OSError):
            raise ToolError("The search engine could not be reached.") from None
        except (ValueError, LookupError, TypeError):
            raise ToolError("The search engine did not answer in SearXNG's JSON format.") from None
