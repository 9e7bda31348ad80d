"""Making a streamed tool call's input valid JSON.

Anthropic's SDKs raise in mid-stream on invalid JSON, and a model without a grammar may write it.
"""

import json
import re

from deployments.contracts.json_text import MAX_DEPTH

_ESCAPE = (
    r'\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}'
)
_CHARACTERS = rf'(?:[^"\\\x00-\x1f]|{_ESCAPE})*+'
_STRING = re.compile(_CHARACTERS)
_UNFINISHED_ESCAPE = re.compile(r"(?:\\u[dD][89abAB][0-9a-fA-F]{2})?(?:\\(?:u[0-9a-fA-F]{0,3})?)?")

_SPACE = r"[ \t\r\n]*"
_NUMBER = r"-?(?:0|[1-9][0-9]{0,999})(?:\.[0-9]+)?(?:[eE](?:-[0-9]+|\+?(?:[0-2]?[0-9]{1,2}|30[0-7])))?"
_VALUE = rf'{_SPACE}(?:["{{\[]|(?:{_NUMBER}|true|false|null)(?=[ \t\r\n,\]}}]))'
_MEMBER = rf'{_SPACE}"{_CHARACTERS}"{_SPACE}:{_VALUE}'
_ROOT = re.compile(_SPACE + r"\{")
_NEXT = {
    (closer, is_empty): re.compile(rf"{_SPACE}\{closer}|{'' if is_empty else _SPACE + ','}{entry}")
    for closer, entry in (("}", _MEMBER), ("]", _VALUE))
    for is_empty in (True, False)
}
_MAX_BUFFERED_CHARACTERS = 8192


class ToolInput:
    """Passes the arguments on for as long as they are the beginning of a JSON object."""

    def __init__(self) -> None:
        self._raw: list[str] = []
        self._waiting = ""
        self._closers: list[str] = []
        self._has_begun = False
        self._is_empty = True
        self._in_string = False

    def feed(self, text: str) -> str:
        self._raw.append(text)
        if len(self._waiting) > _MAX_BUFFERED_CHARACTERS:
            return ""
        if self._in_string and not self._waiting and _STRING.fullmatch(text):
            return text
        text, position, passed = self._waiting + text, 0, []
        while step := (self._in_a_string if self._in_string else self._between_values)(text, position):
            passed.append(step[0])
            position = step[1]
        self._waiting = text[position:]
        return "".join(passed)

    def finish(self) -> str:
        """Returns the text that completes broken arguments to an object, with all that the model wrote in
        `raw_arguments`.
        """
        raw = "".join(self._raw)
        if (self._has_begun and not self._closers) or not raw.strip():
            return ""
        opening = '"' * self._in_string + "".join(reversed(self._closers[1:])) if self._has_begun else "{"
        comma = "" if self._is_empty and len(self._closers) <= 1 else ", "
        return f'{opening}{comma}"raw_arguments": {json.dumps(raw, ensure_ascii=False)}}}'

    def _in_a_string(self, text: str, position: int) -> tuple[str, int] | None:
        if (run := _STRING.match(text, position)) and run[0]:
            return run[0], run.end()
        if _UNFINISHED_ESCAPE.fullmatch(text, position):
            return None
        self._in_string = text[position] != '"'
        # A raw newline or a stray backslash is taken literally, and escaped.
        return json.dumps(text[position])[1:-1] if self._in_string else '"', position + 1

    def _between_values(self, text: str, position: int) -> tuple[str, int] | None:
        if self._has_begun and not self._closers:
            return None
        found = (_NEXT[self._closers[-1], self._is_empty] if self._has_begun else _ROOT).match(text, position)
        if found is None or ((last := found[0][-1]) in "{[" and len(self._closers) >= MAX_DEPTH - 1):
            return None
        self._has_begun, self._is_empty, self._in_string = True, last in "{[", last == '"'
        if self._is_empty:
            self._closers.append("}" if last == "{" else "]")
        elif last in "}]":
            self._closers.pop()
        return found[0], found.end()
