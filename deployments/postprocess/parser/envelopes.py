"""Parses calls that are written as one JSON object, an envelope: `{"name": "f", "arguments": {…}}`."""

from deployments.postprocess.parser.json_scan import at_json, escaped, scan_json, unquoted
from deployments.postprocess.parser.names import ToolNames
from deployments.postprocess.parser.parts import PartWriter
from deployments.postprocess.parser.reader import Reader, Reading, Write

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_KEYS = ("name", "type", "id", *_ARGUMENT_KEYS)


class EnvelopeReader:
    """With `bare`, no marker has announced a call, so an object counts as one only if it names an offered tool."""

    def __init__(
        self, reader: Reader, parts: PartWriter, names: ToolNames, enders: tuple[str, ...], bare: bool
    ) -> None:
        self._reader = reader
        self._parts = parts
        self._names = names
        self._enders = enders
        self._bare = bare

    def read(self) -> Reading[bool]:
        """Read one envelope or a list of them.

        If the first object is not an envelope, return False. Nothing has been written then, and the caller must rewind.
        """
        reader = self._reader
        is_list = yield from reader.take("[")
        yield from reader.space()
        if not (yield from self._one()):
            return False
        while is_list or self._bare:
            start = reader.position
            yield from reader.space()
            if is_list and (yield from reader.take("]")):
                break
            yield from reader.take(",", ";")
            yield from reader.space()
            if not (yield from self._one()):
                if not (reader.is_exhausted and reader.was_truncated):
                    reader.rewind(start)
                break
        return True

    def _one(self) -> Reading[bool]:
        reader = self._reader
        if not (yield from reader.take("{")):
            return False
        name: str | None = None
        arguments: list[str] | None = None
        others: list[str] = []
        streamed = False
        while (key := (yield from self._key())) is not None:
            if self._bare and not streamed and key not in _KEYS:
                return False
            value: list[str] = []
            if key in _ARGUMENT_KEYS and name and not streamed and (yield from at_json(reader, "{")):
                streamed = True
                self._parts.begin_call(self._names.new_call(name))
                yield from scan_json(reader, self._parts.arguments, self._enders)
                continue
            yield from self._value(value.append)
            if key in _ARGUMENT_KEYS:
                arguments = value
            elif key not in _KEYS:
                others.append(f'"{escaped(key)}": {"".join(value)}')
            elif key == "name" and not streamed and (name := self._name("".join(value))) is None:
                return False
        is_closed = yield from reader.take("}")
        if not streamed:
            if name is None or not is_closed or (self._bare and arguments is None):
                return False
            # Without a key for the arguments, they may stand beside the name.
            text = "{" + ", ".join(others) + "}" if arguments is None else "".join(arguments).strip()
            self._parts.begin_call(self._names.new_call(name))
            # Some models quote the arguments once more, as the API does.
            self._parts.arguments(text if text.startswith("{") else unquoted(text) or "{}")
        self._parts.end_call()
        return True

    def _name(self, text: str) -> str | None:
        name = unquoted(text) or ""
        return (name if name in self._names.tools else None) if self._bare else self._names.resolve(name)

    def _key(self) -> Reading[str | None]:
        reader = self._reader
        yield from reader.space()
        yield from reader.take(",")
        yield from reader.space()
        if not (yield from at_json(reader, '"')):
            return None
        text: list[str] = []
        yield from scan_json(reader, text.append)
        yield from reader.space()
        if not (yield from reader.take(":")):
            return None
        yield from reader.space()
        return unquoted("".join(text))

    def _value(self, write: Write) -> Reading[None]:
        reader = self._reader
        if (yield from at_json(reader, "{", "[", '"')):
            yield from scan_json(reader, write, self._enders)
        else:
            yield from reader.until(reader.markers(",", "}", *self._enders), write)
