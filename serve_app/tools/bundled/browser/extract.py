"""Turns a download into a page of text. This runs in a worker process, which is killed if it takes too long."""

import codecs
import re
from contextlib import suppress
from typing import Any
from urllib.parse import urldefrag, urljoin

import trafilatura
from trafilatura.utils import decode_file

from serve_app.tools.bundled.browser.page import WebPage, escape_markers, host_of, plain_line, wrapped
from serve_app.web.download import Download

_LINK = re.compile(r"\[((?:[^\[\]\n\\]|\\.){1,300})\]\(<?(https?://(?:[^\s()<>]|\([^\s()]*\))+)>?\)")
_MAX_CHARACTERS = 500_000
_MAX_OTHER_LINKS = 300
_CHARSET_SUPERSETS = {
    "iso8859-1": "cp1252",
    "ascii": "cp1252",
    "gb2312": "gb18030",
    "gbk": "gb18030",
    "shift_jis": "cp932",
}


def _decoded(download: Download) -> str:
    with suppress(LookupError, ValueError):
        if download.charset:
            name = codecs.lookup(download.charset).name
            return download.body.decode(_CHARSET_SUPERSETS.get(name, name), errors="replace").removeprefix("\ufeff")
    return decode_file(download.body).removeprefix("\ufeff")


def _links(tree: Any, url: str) -> dict[str, str]:
    """Make the document's links absolute, and return the text of each by its URL."""
    found: dict[str, str] = {}
    with suppress(ValueError):
        url = urljoin(url, next(iter(tree.xpath("//base/@href")), ""))
    for anchor in tree.xpath("//a[@href]"):
        with suppress(ValueError):
            anchor.set("href", target := urljoin(url, anchor.get("href").strip()))
            if host_of(target) and urldefrag(target).url != url and (text := plain_line(anchor.text_content())):
                found.setdefault(target, text)
    return found


def extract(download: Download, as_source: bool) -> WebPage:
    text = _decoded(download)
    page = WebPage(plain_line(host_of(download.url)), download.url, [])

    def numbered(label: str, url: str) -> str:
        page.links.append(url)
        site = "" if host_of(url) == host_of(page.url) else f"†{plain_line(host_of(url))}"
        return f"【{len(page.links) - 1}†{label}{site}】"

    tree = trafilatura.load_html(text) if "html" in download.content_type and not as_source else None
    if tree is not None:
        page.title = plain_line(tree.findtext(".//title")) or page.title
        links = _links(tree, download.url)
        main = trafilatura.extract(tree, download.url, output_format="markdown", include_links=True, favor_recall=True)
        text = main or trafilatura.html2txt(text)
    is_cut = download.is_cut or len(text) > _MAX_CHARACTERS
    text = escape_markers(text[:_MAX_CHARACTERS])
    if tree is not None:
        text = _LINK.sub(lambda link: numbered(link[1], link[2]), text)
        # Trafilatura drops any list of links as a menu, but on an index page that list is the content.
        shown = set(page.links)
        if others := [(label, url) for url, label in links.items() if url not in shown][:_MAX_OTHER_LINKS]:
            text += "\n\n# Other links\n" + "\n".join(numbered(*link) for link in others)
    page.lines = (wrapped(text) or ["The page has no text."]) + ["[The page is too long, and was cut here.]"] * is_cut
    return page
