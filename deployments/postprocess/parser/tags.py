"""Converts arguments that stand between tags to JSON, while they stream.

If the input ends inside a value, the JSON is left open, so that no client takes half a value for a whole one.
"""

import json

from deployments.families.calls import KEY, Calls, TaggedArguments
from deployments.families.value_types import AllowedTypes, ValueSchema
from deployments.postprocess.parser.json_scan import escaped
from deployments.postprocess.parser.raw_text import raw_until, stands_at_call_end
from deployments.postprocess.parser.reader import Reader, Reading, Write, ignore

_MAX_DEPTH = 32
"""Tags that are nested more deeply stay in their value as text."""
_LONGEST_REPEATED_KEY = 256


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

    def abandon(self) -> None:
        if self._pieces:
            self._write('"' + escaped("".join(self._pieces)))


class TagReader:
    def __init__(self, reader: Reader, syntax: Calls, form: TaggedArguments, write: Write) -> None:
        self._reader = reader
        self._syntax = syntax
        self._form = form
        self._write = write
        self._call_closer = syntax.closers[:1]
        # `<` may begin both a key's tag and the closing ones.
        self._tags = (form.before_key, form.after_value.partition(KEY)[0], *syntax.closers)
        self._edge = form.frame or "".join(piece for piece in syntax.closing[:1] if piece.isspace())
        self._value_end = -1

    def read(self, schema: ValueSchema) -> Reading[None]:
        closing = yield from self._members(schema, 0)
        if closing and not (self._reader.is_exhausted and self._reader.was_truncated):
            self._write(closing)

    def _at_key(self) -> Reading[bool]:
        yield from self._reader.space()
        return (yield from self._reader.at(self._reader.markers(*self._tags))) == self._form.before_key

    def _members(self, schema: ValueSchema, depth: int) -> Reading[str | None]:
        """Read an object's or an array's tags. Return the JSON that would close it, or None if one was cut off."""
        reader, form, brackets = self._reader, self._form, ""
        while (yield from self._at_key()):
            reader.skip()
            written: list[str] = []
            if (yield from raw_until(reader, (form.after_key,), written.append)) is None:
                return None
            reader.skip()
            key, before = "".join(written).strip(), ", "
            if not brackets:
                brackets = "[]" if depth and key == form.item_key and "array" in schema.allowed().types else "{}"
                before = brackets[0]
            self._write(before if brackets == "[]" else f"{before}{json.dumps(key, ensure_ascii=False)}: ")
            member = schema.item() if brackets == "[]" else schema.member(key)
            if not (yield from self._value(member, form.closer(key[:_LONGEST_REPEATED_KEY]), depth)):
                return None
        return brackets[1:] or "{}"

    def _value(self, schema: ValueSchema, closer: str, depth: int) -> Reading[bool]:
        reader, form = self._reader, self._form
        allowed = yield from self._open_value(schema)
        if form.item_key and allowed.types & {"object", "array"} and depth < _MAX_DEPTH:
            start = reader.position
            if (yield from self._at_key()):
                closing = yield from self._members(schema, depth + 1)
                if closing is None or reader.is_exhausted:
                    return False
                yield from reader.take(closer)
                self._write(closing)
                return True
            if "string" not in allowed.types and (yield from reader.take(closer)):
                self._write("[]" if "array" in allowed.types else "{}")
                return True
            reader.rewind(start)
        value = _Value(allowed, self._write)
        if form.wrapper and (yield from reader.take(form.wrapper[0])):
            yield from raw_until(reader, form.wrapper[1:], value.add)
            yield from reader.take(form.wrapper[1])
        if is_closed := (yield from self._text(closer, value.add)):
            value.close()
        else:
            value.abandon()
        return is_closed

    def _open_value(self, schema: ValueSchema) -> Reading[AllowedTypes]:
        reader, form, typing = self._reader, self._form, "schema"
        if form.before_value:
            yield from reader.space()
            # A tag whose type attribute is missing has only its bracket left.
            typing = form.before_value.get((yield from reader.take(*form.before_value, ">")) or "", "schema")
        if form.frame:
            yield from reader.take(form.frame)
        if typing == "schema":
            return schema.allowed()
        return AllowedTypes({"string"}) if typing == "string" else AllowedTypes()

    def _text(self, closer: str, add: Write) -> Reading[bool]:
        """Pass a value's text to `add`. It ends at its closing tag or, if that is missing, at the call's."""
        reader, form, edge = self._reader, self._form, self._edge
        ends = (closer, *self._call_closer)
        # Where values stand on lines of their own, the next key's tag ends one too.
        line_ends = (*ends, form.before_key) if form.frame else ends
        while (found := (yield from raw_until(reader, (*ends, edge) if edge else ends, add))) is not None:
            held = edge if found == edge else ""
            if held:
                reader.skip()
                if (found := (yield from reader.at(reader.markers(*line_ends)))) is None or found not in line_ends:
                    add(held)
                    continue
            if found == closer:
                reader.skip()
                add("" if form.frame else held)
                return True
            if found == form.before_key or (yield from self._ends_the_call(found, closer)):
                return True
            yield from reader.take(found)
            add(held + found)
        return False

    def _ends_the_call(self, found: str, closer: str) -> Reading[bool]:
        """Whether the call's closer that was just found is real. It is only quoted if the value closes after all."""
        reader = self._reader
        if (start := reader.position) < self._value_end or not (yield from stands_at_call_end(reader, self._syntax)):
            return False
        yield from reader.take(found)
        following = yield from raw_until(reader, (closer, self._form.before_key), ignore)
        is_real = following != closer and not (following is None and reader.was_truncated)
        self._value_end = start if is_real else reader.position
        reader.rewind(start)
        return is_real
