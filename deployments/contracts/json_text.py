"""Reading JSON that clients wrote."""

import json
import re
from typing import Any

import msgspec

MAX_DEPTH = 100
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_json(text: str | bytes | bytearray) -> Any:
    """Parse JSON, or raise a `ValueError` that says where it is broken.

    A byte order mark and UTF-16 are accepted. Half a surrogate pair, left by a client that cut
    its text, becomes U+FFFD, so every string that comes back can be encoded.
    """
    try:
        try:
            return msgspec.json.decode(text)
        except (msgspec.DecodeError, UnicodeError):
            lenient = json.loads(text)
            return json.loads(_SURROGATE.sub("\ufffd", json.dumps(lenient, ensure_ascii=False)))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def check_depth(value: Any, room: int = MAX_DEPTH) -> None:
    """Raise a `ValueError` for nesting that would exhaust the stack of a template or of an encoder."""
    if isinstance(value, dict | list):
        if not room:
            raise ValueError(f"nested more than {MAX_DEPTH} levels deep")
        for item in value.values() if isinstance(value, dict) else value:
            check_depth(item, room - 1)
