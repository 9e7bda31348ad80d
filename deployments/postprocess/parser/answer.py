"""Parses the answer, which is either text with tool calls in it or one JSON value."""

import re

from deployments.contracts.prompt import Prompt
from deployments.families.base import Family
from deployments.postprocess.parser.calls import CallReader
from deployments.postprocess.parser.json_scan import FENCE, at_json, open_fence, scan_json
from deployments.postprocess.parser.parts import PartWriter
from deployments.postprocess.parser.reader import Reader, Reading, Write, ignore

_BEFORE_FENCE = re.compile(r"[ \t>]{0,20}(?:(?:[-*+]|\d{1,3}[.)]) {1,4})?")  # An indent, or a list's marker.
_LINE_START = 32


def wants_json(prompt: Prompt) -> bool:
    return prompt.constraints.format is not None and prompt.constraints.format.kind == "json_schema"


class AnswerReader:
    def __init__(
        self, family: Family, prompt: Prompt, reader: Reader, parts: PartWriter, calls: CallReader | None
    ) -> None:
        """`calls` is None if the text cannot hold tool calls."""
        self._family = family
        self._prompt = prompt
        self._reader = reader
        self._parts = parts
        self._calls = calls
        self._triggers = calls.triggers if calls else ()
        self._in_fence = False
        self._has_failed_call = False
        self._in_quoted_reasoning = False
        self._fence_end = -1
        self._fences_close = True
        self._line = ""
        self._last = ""

    def read(self, enders: tuple[str, ...] = ()) -> Reading[None]:
        """Read to the end of the input, or up to one of `enders`."""
        if (yield from self.take_opener()):
            self._parts.begin_text()
        if (yield from self._whole_reply(enders)):
            yield from self.plain_text(ignore, enders)
            return
        reader, constraints = self._reader, self._prompt.constraints
        # A call in a code fence is an example, unless the model had to call.
        fences = (FENCE,) if self._calls and not constraints.must_call else ()
        markers = reader.markers_by_id(*self._triggers, *fences, *enders)
        while (found := (yield from reader.until(markers, self._text))) is not None and found not in enders:
            if found in self._triggers and self._in_fence and reader.position > self._fence_end:
                self._in_fence = yield from self._fence_closes()
                continue
            if self._calls and found in self._triggers and not self._in_fence:
                self._has_failed_call = not (yield from self._calls.read(found))
                self._line = ""
                continue
            reader.skip()
            if found in self._family.closers and not self.keeps(found):
                yield from self._closer(found, enders)
                continue
            if found == FENCE:
                self._in_fence = self._fences_close and not self._in_fence and bool(_BEFORE_FENCE.fullmatch(self._line))
            if found == FENCE or found in self._triggers or self._is_quoted(found) or self.keeps(found):
                self._text(found)

    def _closer(self, closer: str, enders: tuple[str, ...]) -> Reading[None]:
        """Drop the answer's closer with the whitespace around it, unless more text shows that it was only quoted."""
        reader, start = self._reader, self._reader.position
        yield from reader.space()
        following = yield from reader.at(reader.markers(*self._triggers, *enders))
        if following or reader.is_exhausted:
            self._parts.end_text()
        else:
            reader.rewind(start)
            self._text(closer)

    def take_opener(self) -> Reading[bool]:
        """Consume what opens the family's answers, if it comes next."""
        if not (openers := self._family.answer.openers):
            return False
        start = self._reader.position
        yield from self._reader.space()
        if not (is_opened := bool((yield from self._reader.take(*openers)))):
            self._reader.rewind(start)
        return is_opened

    def _fence_closes(self) -> Reading[bool]:
        """Look ahead for a line that closes the open code fence.

        If there is none, the fence held no example, and the calls after it are real.
        """
        reader = self._reader
        start = reader.position
        at_line_start = False

        def follow(text: str) -> None:
            nonlocal at_line_start
            _, newline, last = text.rpartition("\n")
            at_line_start = (at_line_start or bool(newline)) and not last.strip(" \t>")

        while (found := (yield from reader.until(reader.literally(FENCE), follow))) is not None:
            if found == FENCE and at_line_start:
                break
            reader.skip()
            at_line_start = False
        self._fence_end, self._fences_close = reader.position, found is not None
        reader.rewind(start)
        return self._fences_close

    def plain_text(self, write: Write, enders: tuple[str, ...]) -> Reading[str | None]:
        """Pass text to `write` up to one of `enders`, dropping control tokens that have no meaning here."""
        reader = self._reader
        markers = reader.markers_by_id(*enders)
        while (found := (yield from reader.until(markers, write))) is not None and found not in enders:
            reader.skip()
            if self.keeps(found):
                write(found)
        return found

    def keeps(self, token: str) -> bool:
        """Whether a control token that has no meaning in its place is shown to the client anyway."""
        is_call_text = (not self._calls or self._has_failed_call) and token in self._family.call_tokens
        return is_call_text or not self._prompt.output.skip_special_tokens

    def _is_quoted(self, token: str) -> bool:
        """Whether the answer talks about a marker: in code, or as a pair of reasoning markers after other text."""
        reasoning = self._family.reasoning
        if reasoning and token == reasoning.opener and self._last:
            self._in_quoted_reasoning = True
            return True
        if reasoning and token == reasoning.closer and self._in_quoted_reasoning:
            self._in_quoted_reasoning = False
            return True
        is_structure = token in self._family.call_tokens or (reasoning is not None and token == reasoning.closer)
        return is_structure and (self._in_fence or self._last == "`")

    def _text(self, text: str) -> None:
        self._parts.text(text)
        _, newline, line = text.rpartition("\n")
        self._line = (line if newline else self._line + line)[:_LINE_START]
        self._last = text[-1] if self._last or text.strip() else ""

    def _whole_reply(self, enders: tuple[str, ...]) -> Reading[bool]:
        """Read the JSON at the start of the answer, if that JSON is a tool call or the required answer.

        Return True if the text after it must be discarded.
        """
        reader, constraints, calls = self._reader, self._prompt.constraints, self._calls
        may_be_call = calls is not None and (constraints.must_call or self._family.calls.trigger is None)
        if not may_be_call and not wants_json(self._prompt):
            return False
        start = reader.position
        yield from reader.space()
        markers = reader.markers_by_id(*self._triggers)
        while (found := (yield from reader.at(markers))) and found not in (*self._triggers, *enders):
            reader.skip()
            yield from reader.space()
        is_fenced = (constraints.must_call or wants_json(self._prompt)) and (yield from open_fence(reader))
        opener = None if found else (yield from at_json(reader, "{", "[", '"'))
        if calls and may_be_call and not found:
            if (yield from calls.read_bare()):
                return is_fenced
            if constraints.tool_choice == "named" and constraints.allowed_tools and opener == "{":
                yield from calls.read_arguments(constraints.allowed_tools[0])
                return True
        if wants_json(self._prompt) and opener:
            yield from scan_json(reader, self._parts.text, enders)
            return True
        if wants_json(self._prompt) and is_fenced:
            yield from self.plain_text(lambda text: self._parts.text(text.replace("\n", "")), (FENCE, *enders))
            return True
        reader.rewind(start)
        return False
