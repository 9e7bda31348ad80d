"""Fetches the images and PDFs that a conversation names by URL, so that no other stage needs a network."""

import asyncio
import base64
import re
import time
from typing import NamedTuple

from msgspec.structs import replace

from deployments.contracts.media import MAX_FILE_BYTES, Media, Part, new_media
from deployments.runtime.memory import Cache, size_of
from serve_app.settings.application import MediaUrls

MAX_DOWNLOADS = 200
MAX_TOTAL_BYTES = 96 * 2**20
"""Both are for one request."""
_AT_ONCE = 8
_NEW_FOR_S = 5
"""The same URL in a new turn may show a new picture. This only spans the calls of one request, such as for counting."""
_FAILED_FOR_S = 600
_ACCEPT = "image/png,image/jpeg,image/webp,image/gif,application/pdf,*/*;q=0.5"
_URL = re.compile(r"\s{0,8}https?://", re.IGNORECASE)


def is_url(media: Media) -> bool:
    return bool(_URL.match(media.source or ""))


class Fetched(NamedTuple):
    file: Media | str
    """The content, or a problem that is worded to follow "it"."""
    at: float = 0

    @property
    def size(self) -> int:
        return 0 if isinstance(self.file, str) else len(self.file.source or "") * 3 // 4

    def is_good(self, is_new: bool) -> bool:
        """A history keeps the picture that the model has seen, and with it its place in the prefix cache."""
        age = time.monotonic() - self.at
        return age < _NEW_FOR_S if is_new else isinstance(self.file, Media) or age < _FAILED_FOR_S

    def part(self, media: Media) -> Part:
        if isinstance(self.file, str):
            return media.left_out(self.file)
        return replace(media, key=self.file.key, source=self.file.source)


class MediaFetcher:
    def __init__(self, settings: MediaUrls) -> None:
        self._settings = settings
        self._fetched: Cache[str, Fetched] = Cache("media_urls")

    async def fetch(self, media: list[Media], new_keys: set[str]) -> dict[str, Fetched]:
        """The outcome for each key. `new_keys` are those of the newest turn. At a limit, the oldest are left out."""
        urls = {each.key: (each.source or "").strip() for each in reversed(media)}
        if not self._settings.fetch:
            return dict.fromkeys(urls, Fetched("is a URL, and this server fetches none"))
        found = {key: old for key in urls if (old := self._fetched.get(key)) and old.is_good(key in new_keys)}
        pending = iter([key for key in urls if key not in found][:MAX_DOWNLOADS])
        deadline, total = asyncio.get_running_loop().time() + self._settings.timeout_s, 0

        async def work() -> None:
            nonlocal total
            for key in pending:
                found[key] = outcome = Fetched(await self._download(urls[key], deadline), time.monotonic())
                self._fetched.put(key, outcome, size_of(outcome))
                if (total := total + outcome.size) > MAX_TOTAL_BYTES or asyncio.get_running_loop().time() >= deadline:
                    return

        if len(found) < len(urls):
            await asyncio.gather(*(work() for _ in range(_AT_ONCE)))
        beyond, total = Fetched("goes beyond the limits on what is fetched for one request"), 0
        for key in urls:
            total += found.setdefault(key, beyond).size
            found[key] = found[key] if total <= MAX_TOTAL_BYTES else beyond
        return found

    async def _download(self, url: str, deadline: float) -> Media | str:
        from serve_app.web.download import DownloadFailed, guarded_download  # It imports aiohttp.

        networks, domains = self._settings.private_networks, self._settings.allowed_domains
        try:
            async with asyncio.timeout_at(deadline):
                download = await guarded_download(url, _ACCEPT, MAX_FILE_BYTES, networks, domains)
        except TimeoutError:
            return f"could not be fetched within {self._settings.timeout_s:g} s"
        except DownloadFailed as error:
            return str(error)
        if download.is_cut:
            return f"is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB"
        return await asyncio.to_thread(lambda: new_media("image", base64.b64encode(download.body).decode()))
