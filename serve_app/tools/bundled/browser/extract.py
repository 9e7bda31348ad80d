"""From a download to a page. This runs in a worker process, which is killed if it takes too long."""

import re
from contextlib import suppress

import trafilatura
from trafilatura.utils import decode_file

from serve_app.tools.bundled.browser.page import Page, defused, host_of, plain, wrapped
from serve_app.tools.bundled.browser.web import Download

_LINK = re.compile(r"\[((?:[^\[\]\n\\]|\\.){1,300})\]\(<?(https?://(?:[^\s()<>]|\([^\s()]*\))+)>?\)")
_MOST_CHARACTERS = 500_000
_NO_BREAK = "\x01"


def _decoded(download: Download) -> str:
    with suppress(LookupError, ValueError):
        if download.charset:
            return download.body.decode(download.charset, errors="replace").removeprefix("\ufeff")
    return decode_file(download.body).removeprefix("\ufeff")


def extract(download: Download, as_source: bool) -> Page:
    text = _decoded(download)
    page = Page(plain(host_of(download.url)), download.url, [])

    def numbered(link: re.Match[str]) -> str:
        page.links.append(link[2])
        site = "" if host_of(link[2]) == host_of(page.url) else f"†{plain(host_of(link[2]))}"
        return f"【{len(page.links) - 1}†{link[1][:60]}{site}】".replace(" ", _NO_BREAK)

    tree = trafilatura.load_html(text) if "html" in download.content_type and not as_source else None
    if tree is not None:
        page.title = plain(tree.findtext(".//title")) or page.title
        tree.make_links_absolute(download.url, handle_failures="discard")
        main = trafilatura.extract(tree, download.url, output_format="markdown", include_links=True, favor_recall=True)
        text = main or trafilatura.html2txt(text)
    is_cut = download.is_cut or len(text) > _MOST_CHARACTERS
    text = defused(text[:_MOST_CHARACTERS])
    page.lines = [line.replace(_NO_BREAK, " ") for line in wrapped(text if tree is None else _LINK.sub(numbered, text))]
    page.lines = (page.lines or ["The page has no text."]) + ["[The page is too long, and was cut here.]"] * is_cut
    return page
