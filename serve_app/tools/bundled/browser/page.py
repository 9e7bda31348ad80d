"""A page as numbered lines, and the views of it that the model reads."""

import re
import textwrap
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any
from urllib.parse import quote, urlsplit

WIDTH = 100
_VIEW_CHARACTERS = 5000
_MAX_LINES = 200
_MAX_MATCHES = 30
_MARKUP = re.compile(r"【\d+†|(?:†[^†】\s]*)?】|[\s*_`\\]")
_MARKER_LOOKALIKES = str.maketrans("【】†", "〖〗‡")


def plain_line(text: Any, max_length: int = 200) -> str:
    """Reduce untrusted text to one short line that cannot be mistaken for a link or a citation."""
    return " ".join(escape_markers(str(text or "")).split())[:max_length]


def escape_markers(text: str) -> str:
    """Replace the characters that mark links and citations with look-alikes, so that a page cannot forge them."""
    return text.translate(_MARKER_LOOKALIKES)


def host_of(url: Any) -> str:
    """The URL's host, or an empty string if the browser could not open the URL."""
    try:
        parts = urlsplit(str(url))
    except ValueError:
        return ""
    return parts.hostname or "" if parts.scheme in ("http", "https") and len(url) <= 2000 else ""


def quoted(url: str) -> str:
    return quote(url, safe=":/?#[]@!$&'()*+,;=%")


def wrapped(text: str) -> list[str]:
    # `textwrap` is quadratic in the length of one word.
    pieces = (line[start : start + 20_000] for line in text.splitlines() for start in range(0, len(line) or 1, 20_000))
    return [part for piece in pieces for part in textwrap.wrap(piece, WIDTH, break_on_hyphens=False) or [""]]


@dataclass
class WebPage:
    title: str
    url: str
    lines: list[str]
    links: list["str | tuple[WebPage, int]"] = field(default_factory=list)
    """The target of each numbered link: a URL, or a line of another page."""
    source: "WebPage | None" = None
    """If this page is a list of matches, the page that was searched."""

    def view(self, cursor: int, first: int, count: int) -> str:
        """Show `count` lines from line `first`. If `count` is not positive, show as many as fit in one view."""
        shown, size = [], 0
        for number, line in enumerate(
            self.lines[first : first + min(count if count > 0 else _MAX_LINES, _MAX_LINES)], first
        ):
            shown.append(f"L{number}: {line}")
            if (size := size + len(line)) > _VIEW_CHARACTERS and count <= 0:
                break
        place = f" ({quoted(self.url)})" if self.url else ""
        extent = f"**viewing lines [{first} - {first + len(shown) - 1}] of {len(self.lines) - 1}**"
        return "\n".join([f"[{cursor}] {self.title}{place}", extent, "", *shown])

    def matches(self, pattern: str) -> "WebPage":
        """A page that lists where `pattern` occurs in this one, ignoring case, markup and line breaks."""
        found = WebPage(f"Matches of `{plain_line(pattern)}` in {self.title}", self.url, [], source=self)
        bare = list(map(_searchable, self.lines))
        text, ends, wanted, start = "".join(bare), list(accumulate(map(len, bare))), _searchable(pattern), 0
        while wanted and len(found.links) < _MAX_MATCHES and (start := text.find(wanted, start)) >= 0:
            number = bisect_right(ends, start)
            around = self.lines[max(number - 1, 0) : number + 3]
            # Links in the quoted lines are escaped, because their numbers belong to the searched page.
            found.lines += [f"# 【{len(found.links)}†match at L{number}】", *map(escape_markers, around), ""]
            found.links.append((self, number))
            start = ends[number]
        found.lines = found.lines or ["No match."]
        return found


def _searchable(text: str) -> str:
    return _MARKUP.sub("", text).casefold()


def results_page(query: str, results: list[dict[str, Any]]) -> WebPage:
    page = WebPage(f"Search results for `{plain_line(query)}`", "", [])
    for result in results:
        url = quoted(result["url"])
        title = plain_line(result.get("title")) or "Untitled"
        page.lines += [f"【{len(page.links)}†{title}†{plain_line(host_of(url))}】 {url}"]
        page.lines += [*wrapped(plain_line(result.get("content"), 400)), ""]
        page.links.append(url)
    page.lines = page.lines or ["No results."]
    return page
