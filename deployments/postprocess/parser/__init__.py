"""The parser of every family's output: a streaming state machine that is driven by the family's table.

It is synchronous, does no I/O, looks at each character a bounded number of times, and gives the same result however its
input is split. Output that it cannot parse is returned as text.
"""

from collections.abc import Callable, Collection

from deployments.contracts.events import Ending, Event
from deployments.contracts.prompt import Prompt
from deployments.contracts.steps import FinishReason
from deployments.families.base import Family
from deployments.families.calls import is_tag
from deployments.postprocess.parser.answer import AnswerReader
from deployments.postprocess.parser.calls import CallReader
from deployments.postprocess.parser.channels import read_channels
from deployments.postprocess.parser.inline import read_reasoning
from deployments.postprocess.parser.messages import read_messages
from deployments.postprocess.parser.names import ToolNames
from deployments.postprocess.parser.parts import PartWriter
from deployments.postprocess.parser.reader import Reader, Reading


class Parser:
    def __init__(
        self, family: Family, prompt: Prompt, tokens: Collection[str] | None, salt: Callable[[], bytes]
    ) -> None:
        """`tokens` are the spellings that will come through `feed_token`. With None, all input is text.

        `salt` returns the bytes from which the next call's id is derived.
        """
        self._reader = Reader(family, tokens)
        names = ToolNames(family.calls, prompt, salt)
        self.parts = PartWriter(prompt, holds_space=bool(names.tools or family.closers))
        self._machine = _read(family, prompt, self._reader, self.parts, names)

    def feed(self, text: str) -> None:
        if text and not self._reader.pass_on(text):
            self._reader.feed(text)
            next(self._machine, None)

    def feed_token(self, spelling: str) -> None:
        self._reader.feed_token(spelling)
        next(self._machine, None)

    def take(self) -> list[Event]:
        """Return the events since the last call."""
        events, self.parts.events = self.parts.events, []
        return events

    def finish(self, reason: FinishReason) -> Ending:
        """End the input, and say why the reply ended."""
        self._reader.end(was_truncated=reason == "length")
        next(self._machine, None)
        self.parts.finish()
        if self._reader.was_truncated and self.parts.stop is None:
            return "length"
        return "tool_calls" if self.parts.calls else "stop"


def _read(family: Family, prompt: Prompt, reader: Reader, parts: PartWriter, names: ToolNames) -> Reading[None]:
    if prompt.start == "raw":
        yield from AnswerReader(family, prompt, reader, parts, None).plain_text(parts.text, ())
    elif family.layout == "channels":
        calls = CallReader(family.calls, reader, parts, names)
        yield from read_channels(reader, parts, AnswerReader(family, prompt, reader, parts, None), calls, names)
    elif family.layout == "messages":
        offered = CallReader(family.calls, reader, parts, names) if names.tools else None
        # A trigger such as `to=` begins a call only at the start of a message, but a tag does so in an answer too.
        answer = AnswerReader(family, prompt, reader, parts, offered if is_tag(family.calls.trigger or "") else None)
        yield from read_messages(family, prompt, reader, parts, answer, offered)
    else:
        inline = CallReader(family.calls, reader, parts, names) if names.tools else None
        answer = AnswerReader(family, prompt, reader, parts, inline)
        if family.reasoning:
            openers = inline.reasoning_enders if inline else ()
            yield from read_reasoning(family.reasoning, prompt, reader, parts, answer, openers)
        yield from answer.read()
