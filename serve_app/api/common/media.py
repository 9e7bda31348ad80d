"""Finds the file in a content part. Clients and frameworks mix the forms of all three APIs, so each API takes all."""

import re
from typing import Any, Literal

from deployments.contracts.media import Part, PromptImage, new_media
from serve_app.api.common.unsupported import refuse_unsupported

_SOURCE_KEYS = ("image_url", "image", "file", "source", "file_data", "file_url", "url", "data", "base64")
_TYPE_KEYS = ("media_type", "mime_type", "mimeType")
_START = re.compile(r"\s{0,8}(?:data:([^;,]{0,100})[^,]{0,200},)?\s{0,8}(.{0,8})", re.IGNORECASE)
_PDF_IN_BASE64 = "JVBER"
_IMAGES_IN_BASE64 = ("iVBOR", "/9j/", "R0lGO")


def _kind(part_type: str, source: str, fields: dict[str, Any]) -> Literal["image", "pdf"] | None:
    match = _START.match(source)
    assert match
    declared = str(match[1] or next((fields[key] for key in _TYPE_KEYS if fields.get(key)), "")).lower()
    if match[2].startswith(_PDF_IN_BASE64):
        return "pdf"
    if "image" in part_type or declared.startswith("image/") or match[2].startswith(_IMAGES_IN_BASE64):
        return "image"
    return "pdf" if "pdf" in declared or match[2].lower().startswith(("http://", "https://")) else None


def media_in(part: dict[str, Any], part_type: str, index: int) -> list[Part] | None:
    """An image, or a PDF behind any title that it has. None if the part holds neither."""
    if not any(word in part_type for word in ("image", "file", "document")):
        return None
    source = next((part[key] for key in _SOURCE_KEYS if part.get(key)), None)
    if isinstance(source, dict):
        part, source = part | source, next((source[key] for key in _SOURCE_KEYS if source.get(key)), None)
    if not isinstance(source, str) or (kind := _kind(part_type, source, part)) is None:
        return None
    titles = [part.get(key) for key in ("filename", "title", "context") if kind == "pdf"]
    media = new_media(kind, source, part.get("detail") == "low", index)
    return [*(title for title in titles if title and isinstance(title, str)), media]


def places_of(images: list[PromptImage]) -> list[dict[str, Any]]:
    """Where the images stand among a prompt's tokens, for a client."""
    return [{"offset": image.offset, "length": image.length} for image in images]


def refuse_processor_options(data: dict[str, Any]) -> None:
    """For a request whose question has media. Elsewhere these fields are ignored, so that they cannot end a thread."""
    refuse_unsupported(data, dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs"), ({},)))
