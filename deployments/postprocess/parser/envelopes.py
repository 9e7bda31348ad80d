"""Parses calls that are written as one JSON object, an envelope: `{"name": "f", "arguments": {…}}`."""

from deployments.families.calls import Envelope
from deployments.postprocess.parser.json_scan import at_json, escaped, scan_json, unquoted
from deployments.postprocess.parser.names import ToolNames
from deployments.postprocess.parser.parts import PartWriter
from deployments.postprocess.parser.reader import Reader, Reading, Write

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_WRAPPER_KEY = "function"


class EnvelopeReader:
    """With `bare`, no marker has announced a call, so an object counts as one only if it names an offered tool."""

    def __init__(
        self, form: Envelope, reader: Reader, parts: PartWriter, names: ToolNames, enders: tuple[str, ...], bare: bool
    ) -> None:
        self._form = form
        self._reader = reader
        self._parts = parts
        self._names = names
        self._enders = enders
        self._bare = bare
        self._name_keys = ("name", form.name_key)
        self._argument_keys = (*_ARGUMENT_KEYS, form.key)

    def read(self, in_series: bool) -> Reading[bool]:
        """Read one envelope or a list of them. With `in_series`, several may follow each other without brackets.

        If the first object is not an envelope, return False. Nothing has been written then, and the caller must rewind.
        """
        reader = self._reader
        is_list = yield from reader.take("[")
        yield from reader.space()
        if not (yield from self._one()):
            return False
        while is_list or in_series:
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

    def _one(self, is_wrapped: bool = False) -> Reading[bool]:
        reader = self._reader
        if not (yield from reader.take("{")):
            return False
        name: str | None = None
        arguments: list[str] | None = None
        others: list[str] = []
        streamed = False
        while (key := (yield from self._key())) is not None:
            is_known, holds_arguments = self._is_known(key), key in self._argument_keys
            is_first_object = not (name or streamed) and (yield from at_json(reader, "{"))
            if is_first_object and self._form.name_key is None and (key in self._names.tools or not is_known):
                name, is_known, holds_arguments = self._name(key), True, True
            elif is_first_object and key == _WRAPPER_KEY and not is_wrapped:
                if not (streamed := (yield from self._one(is_wrapped=True))):
                    return False
                continue
            if self._bare and not streamed and not is_known:
                return False
            value: list[str] = []
            if holds_arguments and name and not streamed and (yield from at_json(reader, "{")):
                streamed = True
                self._parts.begin_call(self._names.new_call(name))
                yield from scan_json(reader, self._parts.arguments, self._enders)
                continue
            yield from self._value(value.append)
            if holds_arguments:
                arguments = value
            elif not is_known:
                others.append(f'"{escaped(key)}": {"".join(value)}')
            elif key in self._name_keys and not streamed and (name := self._name(unquoted("".join(value)))) is None:
                return False
        is_closed = yield from reader.take("}")
        if streamed:
            self._parts.end_call()
            return True
        return bool(is_closed) and self._whole_call(name, arguments, others)

    def _whole_call(self, name: str | None, arguments: list[str] | None, others: list[str]) -> bool:
        """Write a call whose arguments could not be streamed, if the object was one."""
        if name is None or (self._bare and arguments is None):
            return False
        # Without a key for the arguments, they may stand beside the name.
        text = "{" + ", ".join(others) + "}" if arguments is None else "".join(arguments).strip()
        self._parts.begin_call(self._names.new_call(name))
        # Some models quote the arguments once more, as the API does.
        self._parts.arguments(text if text.startswith("{") else unquoted(text) or "{}")
        self._parts.end_call()
        return True

    def _is_known(self, key: str) -> bool:
        return key in ("type", "id", *self._name_keys, *self._argument_keys) or f'"{key}"' in (self._form.shape or "")

    def _name(self, name: str | None) -> str | None:
        return (name if name in self._names.tools else None) if self._bare else self._names.resolve(name or "")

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
