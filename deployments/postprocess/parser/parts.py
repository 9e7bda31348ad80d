"""The parser's output: events for the parts of a reply (reasoning, text and calls) as they start, grow and end.

Whitespace that only separates two parts is dropped.
"""

from dataclasses import dataclass, field

from deployments.contracts.events import Event, PartDelta, PartEnd, PartKind, PartStart
from deployments.contracts.prompt import Prompt
from deployments.postprocess.stop_strings import StopStrings


@dataclass
class ParsedCall:
    id: str
    name: str
    arguments: list[str] = field(default_factory=list)


class _TrimmedText:
    """Trims a stream of text. Trailing whitespace is held back until more text shows that it is not at the end."""

    def __init__(self, trailing: str) -> None:
        self.leading = ""
        """The characters to drop before the next word."""
        self.held: list[str] = []
        self.begun = False
        self._trailing = trailing

    def is_plain(self, text: str) -> bool:
        """Whether `release` would return the text unchanged."""
        return self.begun and not (self.leading or self.held) and text[-1:] not in self._trailing

    def release(self, text: str) -> str:
        if self.leading:
            text = text.lstrip(self.leading)
            self.leading = "" if text else self.leading
        if not (body := text.rstrip(self._trailing)):
            self.held += [text] if text else []
            return ""
        self.begun = True
        released = "".join(self.held) + body if self.held else body
        self.held = [text[len(body) :]] if len(body) < len(text) else []
        return released

    def new_paragraph(self) -> None:
        self.leading = "\n"
        self.held = ["\n"] if self.begun else []


class PartWriter:
    """Turns what the readers find into events. It also applies the stop strings and the limit of one call."""

    def __init__(self, prompt: Prompt, holds_space: bool) -> None:
        """`holds_space` is for an answer that a call or a closer may follow, before which whitespace is dropped."""
        self.events: list[Event] = []
        self.calls: list[ParsedCall] = []
        self.unread_calls = 0
        """How many times something that began as a call could not be parsed, and was returned as text."""
        self.may_stop = True
        self.stop: str | None = None
        """The stop string that ended the answer. Nothing is written after it."""
        self.in_reasoning = False
        self._stops = StopStrings(prompt.output.stop, prompt.output.include_stop) if prompt.output.stop else None
        self._max_calls = None if prompt.constraints.parallel_calls else 1
        self._open: PartKind | None = None
        self._reasoning = _TrimmedText("\n")
        self._text = _TrimmedText(" \t\r\n" if holds_space else "")

    def begin_reasoning(self) -> None:
        self.in_reasoning = True
        self._reasoning.new_paragraph()

    def reasoning(self, text: str) -> None:
        self._write("reasoning", self._reasoning.release(text))

    def begin_text(self) -> None:
        """Start answer text that follows reasoning, or that stands in a message of its own."""
        self.in_reasoning = False
        self._text.new_paragraph()

    def end_text(self) -> None:
        self._text.held = []

    def text(self, text: str) -> None:
        if self._open == "text" and self._stops is None and self._text.is_plain(text):
            self.events.append(PartDelta(text))
        else:
            self._answer(self._text.release(text))

    def begin_call(self, call: ParsedCall) -> None:
        self.in_reasoning = False
        self._close()
        text = self._text
        text.held = text.held if text.begun else []
        text.leading = " \t\r\n" if text.held or not text.begun else ""
        if self.stop is None and len(self.calls) != self._max_calls:
            self.calls.append(call)
            self.events.append(PartStart("tool_call", call.id, call.name))
            self._open = "tool_call"

    def arguments(self, text: str) -> None:
        if text and self._open == "tool_call":
            self.calls[-1].arguments.append(text)
            self.events.append(PartDelta(text))

    def end_call(self) -> None:
        self._close()

    def finish(self) -> None:
        if self._open == "text" or not (self.calls or self._reasoning.begun):
            self._answer("".join(self._text.held))
        self._close()

    def _answer(self, text: str) -> None:
        if self._stops is None:
            self._write("text", text)
        elif self.stop is None:
            self._write("text", self._stops.feed(text, self.may_stop))
            self.stop = self._stops.found

    def _write(self, kind: PartKind, text: str) -> None:
        if text and self.stop is None:
            if self._open != kind:
                self._close(flush=kind != "text")
                self._open = kind
                self.events.append(PartStart(kind))
            self.events.append(PartDelta(text))

    def _close(self, flush: bool = True) -> None:
        if flush and self._stops is not None:
            self._write("text", self._stops.flush())
        if self._open is not None:
            self._open = None
            self.events.append(PartEnd())
