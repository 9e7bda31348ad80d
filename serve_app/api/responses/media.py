"""Images and PDFs as parts of an item, in the one form in which they are stored and listed."""

from typing import Any

from deployments.contracts.media import Media, Part
from serve_app.api.common.content import parts_of, read_part
from serve_app.pipeline.media_urls import is_url
from serve_app.store.files import is_file
from serve_app.store.records import Item


def _file_part(titles: list[Part], media: Media, given: Any) -> Item:
    detail = {"detail": given["detail"]} if given.get("detail") in ("high", "original") else {}
    detail = {"detail": "low"} if media.is_low_detail else detail
    if media.kind == "image":
        return {"type": "input_image", "image_url": media.source, "detail": "auto"} | detail
    name = {"filename": "\n".join(map(str, titles))} if titles else {}
    return {"type": "input_file", "file_url" if is_url(media) else "file_data": media.source} | name | detail


def input_parts(content: Any) -> list[Item]:
    parts = []
    for given in parts_of(content):
        *titles, last = read_part(given, 0)
        parts.append({"type": "input_text", "text": last} if isinstance(last, str) else _file_part(titles, last, given))
    return parts


def neutral_parts(parts: list[Item]) -> list[Part]:
    return [
        each for at, part in enumerate(parts) for each in (read_part(part, at) if is_file(part) else [part["text"]])
    ]
