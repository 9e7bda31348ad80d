"""Parses tool calls in a family's syntax."""

from deployments.families.calls import BareArguments, Calls, Envelope, Pieces, TaggedArguments
from deployments.postprocess.parser.arguments import read_bare, read_tagged
from deployments.postprocess.parser.envelopes import EnvelopeReader
from deployments.postprocess.parser.json_scan import FENCE, at_json, open_fence, scan_json, unquoted
from deployments.postprocess.parser.names import ToolNames
from deployments.postprocess.parser.parts import PartWriter
from deployments.postprocess.parser.reader import Reader, Reading


class CallReader:
    def __init__(self, syntax: Calls, reader: Reader, parts: PartWriter, names: ToolNames) -> None:
        self._syntax = syntax
        self._reader = reader
        self._parts = parts
        self._names = names
        section = syntax.section or ((), ())
        self._openers = syntax.spellings(*syntax.opening[:1])
        self._section_openers = syntax.spellings(*section[0])
        self._section_closers = syntax.spellings(*section[1])
        self._closers = syntax.spellings(*syntax.closing, *section[1])
        self.triggers = self._section_openers + self._openers
        """The markers that begin tool calls in the answer."""
        self.reasoning_enders = self._section_openers or self._openers

    def read(self, trigger: str) -> Reading[None]:
        """Read the calls after a trigger that was just found. Anything that proves not to be a call is returned as
        text.
        """
        reader = self._reader
        start = reader.position
        if self._syntax.section is None:
            if (yield from self._call()):
                return
        else:
            if trigger in self._section_openers:
                reader.skip()
            while True:
                yield from reader.space()
                if (yield from reader.take(*self._section_closers)):
                    return
                if not (yield from self._call()):
                    break
                start = reader.position
        # A header that the token limit cut off is dropped, because it is neither a call nor text for the user.
        if not (reader.is_exhausted and reader.was_truncated):
            unread = reader.since(start)
            self._parts.unread_calls += bool(unread.strip())
            self._parts.text(unread)

    def read_bare(self) -> Reading[bool]:
        """Read JSON envelopes that no marker announces. If there are none, consume nothing."""
        start = self._reader.position
        found = yield from EnvelopeReader(self._reader, self._parts, self._names, (), bare=True).read()
        if not found:
            self._reader.rewind(start)
        return found

    def read_arguments(self, name: str, enders: Pieces = ()) -> Reading[None]:
        """Read the JSON arguments of a call whose name is already known."""
        self._parts.begin_call(self._names.new_call(name))
        yield from self._json(enders)
        self._parts.end_call()

    def _call(self) -> Reading[bool]:
        reader, syntax = self._reader, self._syntax
        is_opened = yield from reader.take(*self._openers)
        yield from reader.space()
        # Models of every family sometimes fall back on the commonest syntax, a JSON envelope.
        if (yield from at_json(reader, "{", "[")):
            found = yield from EnvelopeReader(reader, self._parts, self._names, self._closers, bare=False).read()
        else:
            found = bool(is_opened) and not isinstance(syntax.arguments, Envelope) and (yield from self._named())
        if found:
            yield from self._pieces(syntax.closing)
        return found

    def _named(self) -> Reading[bool]:
        reader, syntax = self._reader, self._syntax
        yield from self._pieces(syntax.opening[1:])
        header = yield from self._word()
        if reader.is_exhausted and (reader.was_truncated or header not in self._names.tools):
            return False
        if (name := self._names.resolve(header)) is None:
            return False
        written_id = (
            (yield from self._word()) if syntax.id_marker and (yield from reader.take(syntax.id_marker)) else ""
        )
        self._parts.begin_call(self._names.new_call(name, written_id))
        yield from self._pieces(syntax.after_name)
        yield from reader.space()
        form, write = syntax.arguments, self._parts.arguments
        if (yield from self._is_json()):
            yield from self._json(self._closers + self._openers)
        elif isinstance(form, TaggedArguments):
            yield from read_tagged(reader, form, self._closers, self._names.tools.get(name, {}), write)
        elif isinstance(form, BareArguments) and (yield from at_json(reader, "{")):
            yield from read_bare(reader, form, self._closers, write)
        else:
            yield from self._json(self._closers + self._openers)
        self._parts.end_call()
        return True

    def _is_json(self) -> Reading[bool]:
        """Whether an object with a quoted key comes next, which models of any family write at times."""
        reader = self._reader
        start = reader.position
        if is_json := bool((yield from reader.take("{"))):
            yield from reader.space()
            is_json = bool((yield from at_json(reader, '"')))
        reader.rewind(start)
        return is_json

    def _word(self) -> Reading[str]:
        syntax = self._syntax
        following = [piece for piece in syntax.after_name if piece.strip()][:1]
        ends = ["\n", "{", *syntax.spellings(*following), *self._closers, *self._openers]
        if isinstance(syntax.arguments, TaggedArguments):
            ends.append(syntax.arguments.before_key)
        if syntax.id_marker:
            ends.append(syntax.id_marker)
        word: list[str] = []
        yield from self._reader.space()
        yield from self._reader.until(self._reader.markers(*ends), word.append)
        return "".join(word).strip()

    def _json(self, enders: Pieces) -> Reading[None]:
        reader = self._reader
        yield from reader.space()
        is_fenced = FENCE not in self._closers and (yield from open_fence(reader))
        opener = yield from at_json(reader, "{", "[", '"')
        if opener == '"':
            pieces: list[str] = []
            yield from scan_json(reader, pieces.append)
            self._parts.arguments(unquoted("".join(pieces)) or "{}")
        elif opener:
            yield from scan_json(reader, self._parts.arguments, enders)
            if is_fenced:
                yield from self._pieces((FENCE,))
        elif not (reader.is_exhausted and reader.was_truncated):
            self._parts.arguments("{}")

    def _pieces(self, pieces: Pieces) -> Reading[None]:
        for piece in pieces:
            if piece.strip():
                yield from self._reader.space()
                yield from self._reader.take(*self._syntax.spellings(piece))
