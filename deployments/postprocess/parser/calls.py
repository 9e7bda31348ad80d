"""Parses tool calls in a family's syntax."""

from deployments.families.calls import (
    ID,
    NAME,
    BareArguments,
    Calls,
    Envelope,
    Pieces,
    PythonArguments,
    TaggedArguments,
)
from deployments.families.value_types import ValueSchema
from deployments.postprocess.parser.envelopes import EnvelopeReader
from deployments.postprocess.parser.json_scan import FENCE, at_json, open_fence, scan_json, unquoted
from deployments.postprocess.parser.literals import LiteralReader
from deployments.postprocess.parser.names import ToolNames
from deployments.postprocess.parser.parts import PartWriter
from deployments.postprocess.parser.reader import Reader, Reading, ignore
from deployments.postprocess.parser.tags import TagReader


class CallReader:
    def __init__(self, syntax: Calls, reader: Reader, parts: PartWriter, names: ToolNames) -> None:
        self._syntax = syntax
        self._reader = reader
        self._parts = parts
        self._names = names
        self._section = syntax.section or ((), ())
        self._openers, self._closers = syntax.openers, syntax.closers
        self._section_closers = syntax.spellings(*self._section[1])
        own = syntax.spellings(syntax.trigger or "")
        self.reasoning_enders = () if syntax.has_weak_trigger else own
        self.triggers = own + syntax.spellings(syntax.loose_trigger or "") + syntax.announcers
        """The markers that begin tool calls in the answer."""
        # A word such as `json` may also be a part of a name.
        self._name_ends = [p for p in syntax.spellings(*syntax.after_name) if p not in (NAME, ID) and not p.isalnum()]
        self._name_ends += filter(None, [syntax.id_marker, _arguments_opener(syntax)])

    def read(self, trigger: str) -> Reading[bool]:
        """Read the calls after a trigger that was just found. What proves not to be a call is returned as text, and
        the result is then False.
        """
        reader, syntax = self._reader, self._syntax
        is_loose = trigger == syntax.loose_trigger and isinstance(syntax.arguments, TaggedArguments)
        is_weak = is_loose or syntax.has_weak_trigger  # The text may only happen to hold such a trigger.
        if trigger in syntax.announcers:
            reader.skip()
            start = reader.position
            yield from reader.space()
            failed_at = None if (yield from self._envelopes(bare=False, in_series=True)) else start
        else:
            failed_at = yield from self._group(bare=is_weak)
        # A header that the token limit cut off is dropped, because it is neither a call nor text for the user.
        if failed_at is None or (reader.is_exhausted and reader.was_truncated):
            return True
        self._parts.text(unread := reader.since(failed_at))
        has_failed = bool(unread.strip()) and not is_weak
        self._parts.unread_calls += has_failed
        return not has_failed

    def read_bare(self) -> Reading[bool]:
        """Read calls of offered tools that no marker announces. If there are none, consume nothing."""
        start = self._reader.position
        if (yield from self._envelopes(bare=True, in_series=True)):
            return True
        self._reader.rewind(start)
        is_own_form = self._syntax.trigger is None and not isinstance(self._syntax.arguments, Envelope)
        return is_own_form and (yield from self.read_here(bare=True))

    def read_here(self, bare: bool = False) -> Reading[bool]:
        """Read the calls that begin at this place. If there are none, consume nothing."""
        reader, first = self._reader, self._syntax.spellings(*(self._section[0] or self._openers)[:1])
        start = reader.position
        if first and (yield from reader.at(reader.markers(*first))) not in first:
            return False
        failed_at = yield from self._group(bare)
        if failed_at is None or (self._syntax.trigger and reader.is_exhausted and reader.was_truncated):
            return True
        reader.rewind(failed_at)
        return failed_at > start

    def _group(self, bare: bool) -> Reading[int | None]:
        """Read a section, or else one call. If something is no call, return the position at which it began."""
        reader, (opening, closing) = self._reader, self._section
        start = first = reader.position
        if self._syntax.section is None:
            return None if (yield from self._call(bare)) else start
        yield from self._pieces(opening)
        while True:
            yield from reader.space()
            if (yield from reader.at(reader.markers(*self._section_closers))) in self._section_closers:
                yield from self._pieces(closing)
                return first if bare and start == first else None
            if not (yield from self._call(bare)):
                return start
            start = reader.position

    def read_arguments(self, name: str, enders: Pieces = ()) -> Reading[None]:
        """Read the JSON arguments of a call whose name is already known."""
        self._parts.begin_call(self._names.new_call(name))
        yield from self._json(enders)
        self._parts.end_call()

    def _envelopes(self, bare: bool, in_series: bool) -> Reading[bool]:
        form = self._syntax.arguments if isinstance(self._syntax.arguments, Envelope) else Envelope()
        return EnvelopeReader(form, self._reader, self._parts, self._names, self._closers, bare).read(in_series)

    def _call(self, bare: bool) -> Reading[bool]:
        reader, syntax = self._reader, self._syntax
        is_opened = bool((yield from reader.take(*self._openers)))
        may_follow, rest = is_opened or not self._openers, syntax.opening[bool(self._openers) :]
        is_envelope = isinstance(syntax.arguments, Envelope)
        if is_envelope and may_follow and not ((yield from self._pieces(rest)) or is_opened):
            return False
        yield from reader.space()
        # Models of every family sometimes fall back on the commonest syntax, a JSON envelope.
        if (yield from at_json(reader, "{", "[")):
            found = yield from self._envelopes(bare, in_series=False)
        else:
            found = may_follow and not is_envelope and (yield from self._named(rest, is_opened, bare))
        if found:
            yield from self._pieces(syntax.closing)
            yield from self._separator()
        return found

    def _named(self, opening: Pieces, is_opened: bool, bare: bool) -> Reading[bool]:
        reader, syntax = self._reader, self._syntax
        is_whole = yield from self._pieces(opening)
        header = yield from self._word()
        if reader.is_exhausted and (reader.was_truncated or header not in self._names.tools):
            return False
        if (name := self._names.resolve(header)) is None or (bare and name not in self._names.tools):
            return False
        # A model may slip after a marker and the name of an offered tool. Any other word needs the exact syntax.
        if not (is_opened and name in self._names.tools) and not (is_whole and (yield from self._follows_a_name())):
            return False
        if bare and not (yield from self._has_arguments()):
            return False
        written_id = (
            (yield from self._word()) if syntax.id_marker and (yield from reader.take(syntax.id_marker)) else ""
        )
        self._parts.begin_call(self._names.new_call(name, written_id))
        yield from self._pieces(syntax.after_name)
        yield from reader.space()
        yield from self._arguments(ValueSchema(self._names.tools.get(name, {})))
        self._parts.end_call()
        return True

    def _follows_a_name(self) -> Reading[bool]:
        following = [*self._name_ends, "{"]
        if isinstance(self._syntax.arguments, TaggedArguments):
            following += self._closers
        yield from self._reader.space()
        return (yield from self._reader.at(self._reader.markers(*following))) in following

    def _has_arguments(self) -> Reading[bool]:
        """Whether arguments, or the end of the call, follow the header. Nothing is consumed."""
        reader, start = self._reader, self._reader.position
        yield from self._pieces(self._syntax.after_name)
        yield from reader.space()
        found = yield from reader.take(_arguments_opener(self._syntax) or "{", "{", *self._closers)
        reader.rewind(start)
        return found is not None

    def _arguments(self, schema: ValueSchema) -> Reading[None]:
        reader, syntax, write = self._reader, self._syntax, self._parts.arguments
        form = None if (yield from self._is_json()) else syntax.arguments
        if isinstance(form, TaggedArguments):
            yield from TagReader(reader, syntax, form, write).read(schema)
        elif isinstance(form, BareArguments | PythonArguments) and (yield from at_json(reader, *"{(")):
            yield from LiteralReader(reader, syntax, form, write).read(schema)
        else:
            yield from self._json(self._closers + self._openers)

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
        ends = ["\n", "{", *self._name_ends, *self._closers, *self._openers]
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

    def _separator(self) -> Reading[None]:
        if separator := (self._syntax.separator or "").strip():
            start = self._reader.position
            yield from self._reader.space()
            if not (yield from self._reader.take(separator)):
                self._reader.rewind(start)

    def _pieces(self, pieces: Pieces) -> Reading[bool]:
        """Consume those of the pieces that are there, and say whether all were."""
        reader, is_whole = self._reader, True
        for place, piece in enumerate(pieces):
            if piece in (NAME, ID):
                ends = self._syntax.spellings(*(later for later in pieces[place:] if later not in (NAME, ID)))
                yield from reader.until(reader.markers("\n", "{", *ends, *self._closers), ignore)
            elif piece.strip():
                yield from reader.space()
                is_whole &= bool((yield from reader.take(*self._syntax.spellings(piece))))
        return is_whole


def _arguments_opener(syntax: Calls) -> str | None:
    if isinstance(form := syntax.arguments, TaggedArguments):
        return form.before_key
    return "(" if isinstance(form, PythonArguments) else None
