"""A message's content, which each API gives as a string or as parts. Baton reads only their text."""

import json
from collections.abc import Iterable
from itertools import islice
from typing import Any

from deployments.contracts.errors import InvalidRequest
from serve_app.tools.media import MEDIA, NOTICE_END, media_notice

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_BOOKKEEPING = {"id", "call_id", "tool_use_id", "status", "caller", "cache_control", "fingerprint", "signature"}
_MEDIA_KEYS = {"image_url", "audio_url", "file_data"}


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


def may_have_media(text: str) -> bool:
    return NOTICE_END in text


def _readable(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_readable, value))
    if not isinstance(value, dict):
        return value
    if value.get("type") in ("base64", "image_generation_call"):
        value = value | dict.fromkeys(value.keys() & {"data", "result"}, media_notice("file"))
    return {
        key: media_notice(key) if key in _MEDIA_KEYS else _readable(item)
        for key, item in value.items()
        if item is not None and key not in _BOOKKEEPING and not key.startswith("encrypted")
    }


def foreign_text(record: dict[str, Any]) -> str:
    """What the model reads of a call or a result that another provider's own tool left in a history."""
    return json.dumps(_readable(record), ensure_ascii=False)


def joined(before: str | None, after: str) -> str:
    """Joins two texts of one assistant turn with a blank line, unless there is whitespace between them already."""
    if not before or not after or before[-1].isspace() or after[0].isspace():
        return (before or "") + after
    return f"{before}\n\n{after}"


def open_question(roles: Iterable[tuple[int, str]]) -> int | None:
    """The place of the user's message that awaits an answer, unless it follows a tool's result. `roles` run backwards.

    Media is refused only there, where the user can still leave it out. An agent resends its history, so a refusal
    anywhere else would fail every later turn.
    """
    last, before = [*islice((each for each in roles if each[1] != "system"), 2), (0, ""), (0, "")][:2]
    return last[0] if last[1] == "user" and before[1] != "tool" else None


def refuse_media(content: Any, param: str) -> None:
    try:
        content_text(content, replace_media=False)
    except ValueError as error:
        raise InvalidRequest(f"`{param}` is wrong: {error}.", param) from None
