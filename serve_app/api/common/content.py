"""A message's content, which each API gives as a string or as parts. Baton reads only their text."""

from typing import Any

from serve_app.tools.media import MEDIA, media_notice

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def part_text(part: Any, replace_media: bool) -> str:
    """Returns a part's text. The message of a `ValueError` is worded to follow the name of the content's field."""
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise ValueError("each part must be an object")
    kind = str(part.get("type") or next((key for key in part if key.startswith(tuple(MEDIA))), "text"))[:40]
    if kind in _TEXT_KEYS:
        if not isinstance(text := part.get(_TEXT_KEYS[kind]), str):
            raise ValueError(f"a part of the type {kind!r} needs a string in `{_TEXT_KEYS[kind]}`")
        return text
    if not any(medium in kind for medium in MEDIA):
        raise ValueError(f"it has a part of the unknown type {kind!r}")
    if not replace_media:
        raise ValueError(f"it has a part of the type {kind!r}, and Baton reads only text: no images, audio or files")
    return media_notice(kind)


def parts_of(content: Any) -> list[Any]:
    if not isinstance(content, str | list):
        raise ValueError("it must be a string or a list of parts")
    return [content] if isinstance(content, str) else content


def content_text(content: Any, replace_media: bool) -> str:
    return "\n".join(part_text(part, replace_media) for part in parts_of(content))


def joined(before: str | None, after: str) -> str:
    """Joins two texts of one assistant turn with a blank line, unless there is whitespace between them already."""
    if not before or not after or before[-1].isspace() or after[0].isspace():
        return (before or "") + after
    return f"{before}\n\n{after}"
