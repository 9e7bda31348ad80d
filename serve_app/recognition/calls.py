"""Reads a call syntax off the texts of one call and of two."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from deployments.families.calls import (
    ARGUMENTS,
    ID,
    NAME,
    Arguments,
    BareArguments,
    Calls,
    Envelope,
    JsonArguments,
    Pieces,
    PythonArguments,
)
from serve_app.recognition.pieces import Splitter, common_end, common_start, trimmed
from serve_app.recognition.tags import KEYS, VALUES, read_tags
from serve_app.recognition.turns import CALL_IDS, TOOL_NAMES, Call, Unreadable

WriteCalls = Callable[[list[Call]], str]
"""Gives the text of these calls, and nothing else of their turn."""

SAMPLE = dict(zip(KEYS, VALUES, strict=True))

_NAMES = "|".join(TOOL_NAMES)
_ID_IN_NAME = re.compile(rf"functions\.({_NAMES}):\d+")
_IDS = re.compile("|".join(CALL_IDS) + r"|(?<![A-Za-z\d.])\d(?![A-Za-z\d.])")
_PYTHON = re.compile(rf"\(\s*{KEYS[0]} ?= ?(['\"]){VALUES[0]}\1,\s*{KEYS[1]} ?= ?\1{VALUES[1]}\1\s*\)")
_BARE = re.compile(rf"\{{{KEYS[0]}: ?(\S+?){VALUES[0]}\1, ?{KEYS[1]}: ?\1{VALUES[1]}\1\}}")


class _Core(NamedTuple):
    """The part of a call from its name to the end of its arguments, or its envelope."""

    start: int
    end: int
    after_name: str
    form: Arguments


def _with_variables(text: str) -> str:
    return _IDS.sub(ID, re.sub(_NAMES, NAME, text))


def _objects_around(text: str, start: int, inside: int) -> list[tuple[int, int, dict[str, Any]]]:
    """The JSON objects that begin at `start` or later and hold the position `inside`, the outermost first."""
    found = []
    for brace in re.compile(r"\{").finditer(text, start, inside):
        with suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
            found += [(brace.start(), end, value)] if end > inside else []
    return found


def _envelope(text: str, holder: dict[str, Any], name: str) -> Envelope:
    """`text` has `ARGUMENTS` in it, and `holder` is the object whose value they are."""
    key = next(key for key, value in holder.items() if value == SAMPLE)
    name_key = next((key for key, value in holder.items() if value == name), None)
    form = Envelope(name_key=None) if key == name else Envelope(key, name_key=name_key)
    return form if form.text == (shape := _with_variables(text)) else replace(form, shape=shape)


class _CallReading:
    def __init__(self, write: WriteCalls, splitter: Splitter) -> None:
        self._write = write
        self._splitter = splitter

    def core(self, text: str, name: str, start: int) -> _Core:
        if (key := text.find(KEYS[0], start)) < 0 or name not in text[start:]:
            raise Unreadable("it does not write a call's name and arguments")
        objects = _objects_around(text, start, key)
        if len(objects) > 1 and objects[-1][2] == SAMPLE:
            (begin, end, _), (inner, inner_end, _) = objects[0], objects[-1]
            if name in text[begin:end] and SAMPLE in objects[-2][2].values():
                shape = text[begin:inner] + ARGUMENTS + text[inner_end:end]
                return _Core(begin, end, "", _envelope(shape, objects[-2][2], name))
        if (begin := text.rfind(name, start, key)) < 0:
            raise Unreadable("it writes a call's name after the arguments")
        after = begin + len(name)
        if objects and objects[-1][2] == SAMPLE:
            return _Core(begin, objects[-1][1], text[after : objects[-1][0]], JsonArguments())
        if found := _PYTHON.search(text, after) or _BARE.search(text, after):
            quotes_all = f"{found[1]}40417{found[1]}" in self._arguments({KEYS[0]: 40417})
            form = PythonArguments(quotes_all) if found.re is _PYTHON else BareArguments(found[1], quotes_all)
            return _Core(begin, found.end(), text[after : found.start()], form)
        after_name, tags = read_tags(text[after:key], text[key:], self._arguments, self._splitter)
        closer = tags.closer(KEYS[1])
        if (end := text.find(closer, text.index(VALUES[1], key))) < 0:
            raise Unreadable("its last argument is closed otherwise than the first")
        return _Core(begin, end + len(closer), after_name, tags)

    def _arguments(self, arguments: dict[str, Any]) -> str:
        return self._write([(TOOL_NAMES[0], arguments)])


def read_calls(write: WriteCalls, splitter: Splitter, joint: str = "") -> Calls:
    """`joint` is what stands between two messages, if a reply has several."""

    def pieces(fixed: str) -> Pieces:
        before, found, after = fixed.partition(joint) if joint else (fixed, "", "")
        return (
            (*splitter.split(_with_variables(before)), found, *pieces(after))
            if found
            else splitter.split(_with_variables(fixed))
        )

    reading = _CallReading(write, splitter)
    text, ids_in_names = _ID_IN_NAME.subn(r"\1", write([(name, SAMPLE) for name in TOOL_NAMES]))
    first = last = reading.core(text, TOOL_NAMES[0], 0)
    before, separator = trimmed(pieces(text[: first.start]), end=False), None
    if VALUES[0] in text[first.end :]:
        last = reading.core(text, TOOL_NAMES[1], first.end)
    after = trimmed(pieces(text[last.end :]), start=False)
    if last is first:
        listed = before.index("[") + 1 if "[" in before and "]" in after else 0
        opening, closing = before[listed:], after[: after.index("]")] if listed else after
    else:
        between = pieces(text[first.end : last.start])
        closing = trimmed(common_start(between, after), start=False)
        opening = trimmed(common_end(before, between[len(closing) :]), end=False)
        separator = "".join(between[len(closing) : len(between) - len(opening)])
    section = before[: len(before) - len(opening)], after[len(closing) :]
    return Calls(
        opening=opening,
        after_name=pieces(first.after_name),
        arguments=first.form,
        closing=closing,
        section=section if any(section) else None,
        separator=separator,
        ids="in_name" if ids_in_names else "none",
    )
