"""Converts arguments that a model writes in another syntax to JSON, while they stream."""

import json
from typing import Any

from deployments.families.calls import BareArguments, TaggedArguments
from deployments.families.value_types import AllowedTypes, allowed_types
from deployments.postprocess.parser.json_scan import escaped
from deployments.postprocess.parser.reader import Reader, Reading, Write


class _Value:
    """Buffers a value until it can only be a string, and streams it from then on."""

    def __init__(self, allowed: AllowedTypes, write: Write) -> None:
        self._allowed = allowed
        self._write = write
        self._room = allowed.max_buffered
        self._pieces: list[str] | None = []

    def add(self, text: str) -> None:
        if self._pieces is None:
            self._write(escaped(text))
            return
        self._pieces.append(text)
        self._room -= len(text)
        if self._room < 0:
            self._write('"' + escaped("".join(self._pieces)))
            self._pieces = None

    def close(self) -> None:
        self._write('"' if self._pieces is None else self._allowed.json("".join(self._pieces)))


def _raw_until(reader: Reader, ends: tuple[str, ...], write: Write) -> Reading[str | None]:
    """Pass raw text to `write` up to one of `ends`. Any other marker is written as its spelling."""
    markers = reader.markers(*ends)
    while (found := (yield from reader.until(markers, write))) is not None and found not in ends:
        reader.skip()
        write(found)
    return found


def read_tagged(
    reader: Reader, form: TaggedArguments, closers: tuple[str, ...], parameters: dict[str, Any], write: Write
) -> Reading[None]:
    ends = (form.frame + form.after_value, form.after_value)
    # Where values stand on lines of their own, the next tag also ends one whose closing tag is missing.
    implicit = tuple(form.frame + marker for marker in (form.before_key, *closers[:1])) if form.frame else ()
    before = "{"
    while True:
        yield from reader.space()
        if not (yield from reader.take(form.before_key)):
            break
        key: list[str] = []
        if (yield from _raw_until(reader, (form.after_key,), key.append)) is None:
            break
        reader.skip()
        name = "".join(key).strip()
        write(f"{before}{json.dumps(name, ensure_ascii=False)}: ")
        before = ", "
        value = _Value((yield from _open_value(reader, form, parameters, name)), write)
        found = yield from _raw_until(reader, ends + implicit, value.add)
        while found in implicit[1:] and not (yield from _ends_the_call(reader, implicit[1], closers)):
            reader.skip()
            value.add(implicit[1])
            found = yield from _raw_until(reader, ends + implicit, value.add)
        if found is None and reader.was_truncated:
            return
        value.close()
        if found in ends:
            reader.skip()
    if not (reader.is_exhausted and reader.was_truncated):
        write("{}" if before == "{" else "}")


def _ends_the_call(reader: Reader, tag: str, closers: tuple[str, ...]) -> Reading[bool]:
    """Whether the closing tag just found is the call's own, and not a line of the value. It stays unconsumed."""
    start = reader.position
    reader.skip()
    yield from reader.space()
    is_end = reader.is_exhausted or (yield from reader.take(*closers[1:])) is not None
    reader.rewind(start)
    yield from reader.at(reader.literally(tag))
    return is_end


def _open_value(reader: Reader, form: TaggedArguments, parameters: dict[str, Any], key: str) -> Reading[AllowedTypes]:
    typing = "schema"
    if form.before_value:
        yield from reader.space()
        # A tag whose type attribute is missing has only its bracket left.
        typing = form.before_value.get((yield from reader.take(*form.before_value, ">")) or "", "schema")
    if form.frame:
        yield from reader.take(form.frame)
    return (
        allowed_types(parameters, key)
        if typing == "schema"
        else AllowedTypes({"string"})
        if typing == "string"
        else AllowedTypes()
    )


def read_bare(reader: Reader, form: BareArguments, closers: tuple[str, ...], write: Write) -> Reading[None]:
    """Convert the next object, which has bare keys and quote markers, to JSON."""
    markers = reader.markers(*"{}[],", form.quote, *closers)
    nesting: list[str] = []
    word: list[str] = []
    while (found := (yield from reader.until(markers, word.append))) is not None and found not in closers:
        reader.skip()
        _write_word("".join(word), nesting[-1:] == ["{"], write)
        word.clear()
        if found == form.quote:
            write('"')
            if (yield from _raw_until(reader, (form.quote,), lambda text: write(escaped(text)))) is None:
                return
            reader.skip()
            write('"')
        elif len(found) == 1:
            write(", " if found == "," else found)
            if found in "{[":
                nesting.append(found)
            elif found in "}]":
                nesting.pop()
            if not nesting:
                return


def _write_word(text: str, in_object: bool, write: Write) -> None:
    """Write the text between two delimiters: a key and its colon, a bare value, or both. A key may hold colons."""
    if in_object and ":" in text:
        key, _, text = text.rpartition(":")
        write((json.dumps(key.strip(), ensure_ascii=False) if key.strip() else "") + ": ")
    if text.strip():
        write(AllowedTypes().json(text.strip()))
