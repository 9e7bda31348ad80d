"""Turning the model's citations, such as `【3†L9-L11】`, into links with annotations, as the text arrives."""

import re
from urllib.parse import quote

from serve_app.store.records import Item
from serve_app.tools.pages import Pages

_CITATION = re.compile(r"【(\d{1,6})†(?:L(\d{1,6}))?[^【】\n]{0,40}】")
_BEGUN = re.compile(r"【(?:\d{1,6}(?:†[^【】\n]{0,47})?)?\Z")


class Citations:
    def __init__(self, pages: Pages) -> None:
        self._pages = pages
        self._held = ""
        self._length = 0

    def feed(self, text: str) -> tuple[str, list[Item]]:
        """Returns the text to send, with its annotations. A citation of a page that no tool showed is left as it is."""
        text, self._held = self._held + text, ""
        if begun := _BEGUN.search(text):
            text, self._held = text[: begun.start()], begun[0]
        written, position, annotations = "", 0, []
        for found in _CITATION.finditer(text):
            if link := self._pages.cited(int(found[1]), int(found[2] or 0)):
                # Quoted so that it can end neither the link nor a JSON string around it.
                url = quote(link.url, safe=":/?#@!$&*+,;=%")
                site = url.split("/")[2].rpartition("@")[2].removeprefix("www.")
                written += text[position : found.start()] + " "
                start = self._length + len(written)
                written, position = written + f"([{site}]({url}))", found.end()
                span = {"start_index": start, "end_index": self._length + len(written)}
                annotations.append({"type": "url_citation", "url": link.url, "title": link.title, **span})
        written += text[position:]
        self._length += len(written)
        return written, annotations

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held
