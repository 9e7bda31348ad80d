"""The pages that tools have shown, for citations. They are read from the results' text, in gpt-oss's form:

[3] Title (https://example.org/)
**viewing lines [0 - 0] of 9**
L0: 【0†Title of a search result†example.org】 https://example.org/
"""

import re
from dataclasses import dataclass

_HEADER = re.compile(r"\[(\d{1,6})\] (.{0,3000})\n\*\*viewing lines")
_ENDING_URL = re.compile(r" \((https?://\S+)\)$")
_RESULT = re.compile(r"^L(\d{1,6}): 【\d+†([^†】\n]*)†[^】\n]*】 (https?://\S+)$", re.MULTILINE)


@dataclass(frozen=True)
class Link:
    title: str
    url: str


@dataclass(frozen=True)
class ShownPage:
    cursor: int
    page: Link | None
    """None for a list of search results."""
    results: list[tuple[int, Link]]
    """Each search result, with the number of the line on which it begins."""


def read_shown_page(text: str) -> ShownPage | None:
    if not (header := _HEADER.match(text)):
        return None
    if url := _ENDING_URL.search(header[2]):
        return ShownPage(int(header[1]), Link(header[2][: url.start()], url[1]), [])
    return ShownPage(
        int(header[1]), None, [(int(line), Link(title, url)) for line, title, url in _RESULT.findall(text)]
    )


class Pages:
    def __init__(self) -> None:
        self.next_cursor = 0
        self._shown: dict[int, ShownPage] = {}
        self._titles: dict[str, str] = {}

    def add(self, text: str) -> None:
        if shown := read_shown_page(text):
            self._shown[shown.cursor] = shown
            self.next_cursor = max(self.next_cursor, shown.cursor + 1)
            if shown.page:  # The first title wins, because a list of matches has its page's URL but another title.
                self._titles.setdefault(shown.page.url, shown.page.title)

    def cited(self, cursor: int, line: int) -> Link | None:
        if (shown := self._shown.get(cursor)) is None:
            return None
        if shown.page:
            return Link(self._titles[shown.page.url], shown.page.url)
        return next((link for first, link in reversed(shown.results) if first <= line), None)
