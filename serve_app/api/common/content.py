"""A message's content, which each API gives as a string or as parts."""

import json
from collections.abc import Iterable
from itertools import islice
from typing import Any, Literal

from msgspec.structs import replace

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.media import MEDIA, NOTICE_END, Part, media_notice
from deployments.contracts.request import Message
from serve_app.api.common.media import media_in

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_BOOKKEEPING = {"id", "call_id", "tool_use_id", "status", "caller", "cache_control", "fingerprint", "signature"}
_MEDIA_KEYS = {"image_url", "audio_url", "file_data"}


def _type_of(part: dict[str, Any]) -> str:
    return str(part.get("type") or next((key for key in part if key.startswith(tuple(MEDIA))), "text"))[:40]


def part_text(part: Any) -> str:
    """A part's text, or a notice. The message of a `ValueError` is worded to follow the name of the content's field."""
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise ValueError("each part must be an object")
    if (kind := _type_of(part)) in _TEXT_KEYS:
        if not isinstance(text := part.get(_TEXT_KEYS[kind]), str):
            raise ValueError(f"a part of the type {kind!r} needs a string in `{_TEXT_KEYS[kind]}`")
        return text
    if not any(medium in kind for medium in MEDIA):
        raise ValueError(f"it has a part of the unknown type {kind!r}")
    return media_notice(kind)


def read_part(part: Any, index: int, refuses_others: bool = False) -> list[Part]:
    """Like `part_text`, but an image or a PDF is kept. With `refuses_others`, nothing becomes a notice."""
    if not isinstance(part, dict) or (kind := _type_of(part)) in _TEXT_KEYS:
        return [part_text(part)]
    if found := media_in(part, kind, index):
        return found
    notice = part_text(part)
    if refuses_others:
        raise ValueError(
            f"it has a part of the type {kind!r} that cannot be read. Baton takes text, and images and PDFs as "
            "base64 or a URL: no audio, video, other files or file ids"
        )
    return [notice]


def parts_of(content: Any) -> list[Any]:
    if not isinstance(content, str | list):
        raise ValueError("it must be a string or a list of parts")
    return [content] if isinstance(content, str) else content


def content_text(content: Any) -> str:
    return "\n".join(map(part_text, parts_of(content)))


def read_content(content: Any, refuses_others: bool = False) -> list[Part]:
    return [read for index, part in enumerate(parts_of(content)) for read in read_part(part, index, refuses_others)]


def may_have_notice(parts: Iterable[Part]) -> bool:
    return any(isinstance(part, str) and NOTICE_END in part for part in parts)


def as_question(message: Message, field: str) -> Message:
    """Has the message's media refused by name if they cannot be shown. `field` is that of its content."""
    if not message.parts:
        return message
    parts = [part if isinstance(part, str) else replace(part, param=f"{field}[{part.index}]") for part in message.parts]
    return replace(message, parts=parts)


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


class TurnTexts:
    """Adds texts to assistants' turns, with a blank line between two unless there is whitespace already.

    A turn has all its texts only after `finish`. Joining them one by one would take quadratic time.
    """

    def __init__(self) -> None:
        self._pieces: dict[tuple[int, str], tuple[Message, list[str]]] = {}

    def add(self, turn: Message, field: Literal["content", "reasoning"], text: str | None) -> None:
        if text and not (first := getattr(turn, field)):
            setattr(turn, field, text)
        elif text:
            _, pieces = self._pieces.setdefault((id(turn), field), (turn, [first]))
            pieces += [text] if pieces[-1][-1].isspace() or text[0].isspace() else ["\n\n", text]

    def finish(self) -> None:
        for (_, field), (turn, pieces) in self._pieces.items():
            setattr(turn, field, "".join(pieces))


def open_question(roles: Iterable[tuple[int, str]]) -> int | None:
    """The place of the user's message that awaits an answer, unless it follows a tool's result. `roles` run backwards.

    Media is refused only there, where the user can still leave it out. An agent resends its history, so a refusal
    anywhere else would fail every later turn.
    """
    last, before = [*islice((each for each in roles if each[1] != "system"), 2), (0, ""), (0, "")][:2]
    return last[0] if last[1] == "user" and before[1] != "tool" else None


def refuse_other_media(content: Any, param: str) -> None:
    try:
        read_content(content, refuses_others=True)
    except ValueError as error:
        raise InvalidRequest(f"`{param}` is wrong: {error}.", param) from None
