"""Parses a Harmony reply: a series of messages, each with a header that names its channel and recipient."""

import json
import re

from deployments.families.harmony import CALL, CHANNEL, CONSTRAIN, END, FUNCTIONS, MESSAGE, PYTHON, START
from deployments.postprocess.parser.answer import AnswerReader
from deployments.postprocess.parser.calls import CallReader
from deployments.postprocess.parser.json_scan import at_json
from deployments.postprocess.parser.names import ToolNames
from deployments.postprocess.parser.parts import PartWriter
from deployments.postprocess.parser.reader import Reader, Reading

_BODY_ENDS = (END, CALL, START, CHANNEL)
_HEADER_STARTS = (START, CHANNEL, CONSTRAIN, MESSAGE, "to=")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_ANALYSIS = re.compile(re.escape(CHANNEL) + r"\s*analysis")


def read_channels(
    reader: Reader, parts: PartWriter, answer: AnswerReader, calls: CallReader, names: ToolNames
) -> Reading[None]:
    while True:
        start = reader.position
        yield from reader.space()
        found = yield from reader.at(reader.markers(*_HEADER_STARTS))
        if reader.is_exhausted:
            return
        if found in (END, CALL):
            reader.skip()
        elif found not in _HEADER_STARTS:
            reader.rewind(start)
            yield from answer.read(_BODY_ENDS)
        elif (header := (yield from _header(reader, parts))) is not None:
            yield from _body(header, reader, parts, answer, calls, names)


def _header(reader: Reader, parts: PartWriter) -> Reading[str | None]:
    """Read a message's header. If no body follows, return None and emit it as text, unless the token limit cut it."""
    start = reader.position
    words: list[str] = []
    while (found := (yield from reader.until(reader.markers(), words.append))) is not None:
        reader.skip()
        if found == MESSAGE:
            return reader.since(start)
        if found in (END, CALL):
            break
    if found is not None or not reader.was_truncated:
        parts.text("".join(words).removeprefix("assistant"))
    return None


def _code(name: str, reader: Reader, parts: PartWriter, names: ToolNames) -> Reading[None]:
    """Wrap raw code as `{"code": …}`, the arguments that every other family writes for the Python tool."""

    def write(text: str) -> None:
        parts.arguments(json.dumps(text, ensure_ascii=False)[1:-1])

    parts.begin_call(names.new_call(name))
    parts.arguments('{"code": "')
    if (yield from reader.until(reader.markers(*_BODY_ENDS), write)) is not None or not reader.was_truncated:
        parts.arguments('"}')
    parts.end_call()


def _body(
    header: str, reader: Reader, parts: PartWriter, answer: AnswerReader, calls: CallReader, names: ToolNames
) -> Reading[None]:
    recipient = match[1] if (match := _RECIPIENT.search(header)) else ""
    name = names.native.get(recipient)
    if name and recipient == PYTHON and "json" not in header:
        yield from _code(name, reader, parts, names)
        return
    is_function = recipient.startswith(FUNCTIONS) or recipient in names.tools
    if name or (names.tools and is_function and (name := names.resolve(recipient))):
        start = reader.position
        yield from reader.space()
        if (yield from at_json(reader, "{", END, CALL)) or reader.is_exhausted:
            yield from calls.read_arguments(name, _BODY_ENDS)
            return
        reader.rewind(start)
        if recipient == PYTHON and recipient in names.native:
            yield from _code(name, reader, parts, names)
            return
    parts.unread_calls += recipient not in ("", "assistant", "user")
    if _ANALYSIS.search(header):
        parts.begin_reasoning()
        yield from answer.plain_text(parts.reasoning, _BODY_ENDS)
        parts.in_reasoning = False
    else:
        parts.begin_text()
        yield from answer.read(_BODY_ENDS)
