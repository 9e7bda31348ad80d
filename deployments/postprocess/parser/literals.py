"""Converts arguments that are written like a program's literals to JSON, while they stream.

That is `{a:<|"|>x<|"|>,n:[1]}` or Python's `(a='x', n=[1])`. If the input ends early, the JSON is left open.
"""

import json
import re
import string
import sys

from deployments.families.calls import BareArguments, Calls, PythonArguments
from deployments.families.value_types import AllowedTypes, ValueSchema
from deployments.postprocess.parser.json_scan import escaped, unquoted
from deployments.postprocess.parser.raw_text import raw_until, stands_at_call_end
from deployments.postprocess.parser.reader import Reader, Reading, Write, ignore

_PYTHON_QUOTES = ('"', "'", '"""', "'''")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "\n": ""} | {same: same for same in "\\'\"/"}
_NAME = re.compile(r"[\w.$@-]+")
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


class LiteralReader:
    def __init__(self, reader: Reader, syntax: Calls, form: BareArguments | PythonArguments, write: Write) -> None:
        self._reader = reader
        self._syntax = syntax
        self._is_python = isinstance(form, PythonArguments)
        self._quotes = (form.quote,) if isinstance(form, BareArguments) else _PYTHON_QUOTES
        self._quotes_all = form.quotes_all
        self._write = write
        self._string_end = -1
        self._closing: list[str] = []
        """The JSON that closes each open object and array."""
        self._comma = ""
        self._key = ""

    def read(self, schema: ValueSchema) -> Reading[None]:
        reader, closers = self._reader, self._syntax.closers
        markers = reader.markers(*("{}[]()," if self._is_python else "{}[],"), *self._quotes, *closers)
        yield from reader.take("{", "(")
        self._open("{}")
        word: list[str] = []
        while self._closing and (found := (yield from reader.until(markers, word.append))) is not None:
            self._word("".join(word))
            word.clear()
            if found in closers:  # The model left brackets out.
                self._write("".join(reversed(self._closing)))
                return
            reader.skip()
            if found in self._quotes:
                if not (yield from self._string(found, schema)):
                    return
            elif found == ",":
                self._comma = ", "
            elif found in ("{", "[", "("):
                self._open("{}" if found == "{" else "[]")
            elif found in ("}", "]", ")"):
                self._comma = ""
                self._write(self._closing.pop())

    def _emit(self, text: str) -> None:
        self._write(self._comma + text)
        self._comma = ""

    def _open(self, brackets: str) -> None:
        self._emit(brackets[0])
        self._closing.append(brackets[1])

    def _word(self, text: str) -> None:
        """Write the text between two delimiters: a key and its sign, a bare value, or both. A key may hold colons."""
        sign = "=" if self._is_python and len(self._closing) == 1 else ":"
        if self._closing[-1] == "}" and sign in text:
            key, _, text = text.rpartition(sign)
            self._key = key.strip()
            self._emit((json.dumps(self._key, ensure_ascii=False) if self._key else "") + ": ")
        if text.strip():
            self._emit(AllowedTypes().json(text.strip()))

    def _string(self, quote: str, schema: ValueSchema) -> Reading[bool]:
        """Some templates quote values of every type, so an argument that cannot be a string is read once more."""
        read = self._python_string if self._is_python else self._raw_string
        allowed = schema.member(self._key).allowed() if len(self._closing) == 1 else AllowedTypes()
        is_nullable = self._quotes_all and allowed.types == {"string", "null"}
        if "string" in allowed.types and not is_nullable:
            self._emit('"')
            is_closed = yield from read(quote, self._write)
            self._write('"' * is_closed)
            return is_closed
        pieces = ['"']
        is_closed = yield from read(quote, pieces.append)
        text = "".join(pieces)
        self._emit(allowed.json(unquoted(text + '"') or "") if is_closed else text)
        return is_closed

    def _raw_string(self, quote: str, write: Write) -> Reading[bool]:
        reader, ends = self._reader, (quote, *self._syntax.closers[:1])
        while (found := (yield from raw_until(reader, ends, lambda text: write(escaped(text))))) is not None:
            if found != quote and (yield from self._ends_the_call(found, quote)):
                return True
            yield from reader.take(found)
            if found == quote:
                return True
            write(escaped(found))
        return False

    def _ends_the_call(self, closer: str, quote: str) -> Reading[bool]:
        """Whether the call's closer that was just found is real. It is only quoted if the string closes after all."""
        reader = self._reader
        if (start := reader.position) < self._string_end or not (yield from stands_at_call_end(reader, self._syntax)):
            return False
        yield from reader.take(closer)
        if (yield from raw_until(reader, (quote,), ignore)) is None:
            is_real = not reader.was_truncated
        else:
            reader.skip()
            is_real = not (yield from reader.take(*",}])"))
        self._string_end = start if is_real else reader.position
        reader.rewind(start)
        return is_real

    def _python_string(self, quote: str, write: Write) -> Reading[bool]:
        reader, ends = self._reader, (quote, "\\", *self._syntax.closers[:1])
        while (found := (yield from raw_until(reader, ends, lambda text: write(escaped(text))))) is not None:
            # Where the string should have closed is not known then, since brackets may have followed it.
            if found in ends[2:] and (yield from self._ends_the_call(found, quote)):
                return False
            yield from reader.take(found)
            if found == "\\":
                write((yield from self._escape()))
            elif found == quote and (len(self._closing) > 1 or (yield from self._ends_an_argument())):
                return True
            else:  # Some templates escape nothing, and their models learn that.
                write(escaped(found))
        return False

    def _ends_an_argument(self) -> Reading[bool]:
        """Whether the quote that was just read is followed by another argument, or by the end of the call."""
        reader, syntax = self._reader, self._syntax
        start = reader.position
        yield from reader.space()
        found = yield from reader.take(",", ")", *syntax.closers)
        is_end = found is not None or reader.is_exhausted
        if self._quotes_all and found == ",":
            is_end = yield from self._at_name("=")
        elif self._quotes_all and found == ")":
            yield from reader.space()
            if not (reader.is_exhausted or (yield from reader.take("]", *syntax.closers))):
                yield from reader.take(",")
                is_end = yield from self._at_name("(")
        reader.rewind(start)
        return is_end

    def _at_name(self, sign: str) -> Reading[bool]:
        word: list[str] = []
        yield from self._reader.space()
        found = yield from self._reader.until(self._reader.markers(sign, *" \n\"'"), word.append)
        return found == sign and bool(_NAME.fullmatch("".join(word)))

    def _escape(self) -> Reading[str]:
        """The JSON for what follows a backslash. As in Python, a backslash that escapes nothing is kept."""
        letter = (yield from self._reader.take(*_ESCAPES, *_HEX_DIGITS)) or ""
        if letter in _ESCAPES:
            return escaped(_ESCAPES[letter])
        digits, count = "", _HEX_DIGITS.get(letter, 0)
        while len(digits) < count and (digit := (yield from self._reader.take(*string.hexdigits))):
            digits += digit
        if not digits or len(digits) < count or int(digits, 16) > sys.maxunicode:
            return escaped(f"\\{letter}{digits}")
        return json.dumps(chr(int(digits, 16)))[1:-1]
