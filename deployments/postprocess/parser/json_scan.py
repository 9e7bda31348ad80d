"""Finds the end of a JSON value as it streams, without building the value."""

import json
from contextlib import suppress

from deployments.contracts.json_text import read_json
from deployments.postprocess.parser.reader import Reader, Reading, Write

FENCE = "```"
_RAW_CONTROLS = {code: json.dumps(chr(code))[1:-1] for code in range(0x20)}
_IN_STRING = Reader.literally('"', "\\")


def escaped(text: str) -> str:
    """Escape text for the inside of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def at_json(reader: Reader, *openers: str) -> Reading[str | None]:
    """Return which of these characters comes next. One that begins a marker, such as `[EOS]`, does not count."""
    found = yield from reader.at(reader.markers(*openers))
    return found if found in openers else None


def unquoted(text: str) -> str | None:
    """The value of a JSON string. None for anything else."""
    with suppress(ValueError):
        if isinstance(value := read_json(text), str):
            return value
    return None


def open_fence(reader: Reader) -> Reading[bool]:
    """Consume the opening of a code fence around JSON, if one comes next."""
    if not (yield from reader.take(FENCE)):
        return False
    yield from reader.take("json", "JSON")
    yield from reader.space()
    return True


def scan_json(reader: Reader, write: Write, enders: tuple[str, ...] = ()) -> Reading[bool]:
    """Pass on the object, array or string that comes next. False if the input or one of `enders` cuts it short."""
    structure = reader.markers('"', "{", "}", "[", "]", *enders)
    depth = 0
    while (found := (yield from reader.until(structure, write))) is not None and found not in enders:
        reader.skip()
        if len(found) > 1:
            continue  # A control token that means nothing here.
        write(found)
        if found == '"':
            if not (yield from _rest_of_string(reader, write)):
                return False
        else:
            depth += 1 if found in "{[" else -1
        if depth <= 0:
            return True
    return False


def _rest_of_string(reader: Reader, write: Write) -> Reading[bool]:
    def write_text(text: str) -> None:
        # Models write raw newlines into strings at times, which JSON forbids.
        write(text if text.isprintable() else text.translate(_RAW_CONTROLS))

    while (found := (yield from reader.until(_IN_STRING, write_text))) is not None:
        reader.skip()
        write(found if len(found) == 1 else escaped(found))
        if found == '"':
            return True
        if found == "\\" and (following := (yield from reader.at(_IN_STRING))) in ('"', "\\"):
            reader.skip()
            write(following or "")
    return False
