"""Custom tools, which take raw text. Models know only functions, so they see one with a single string parameter."""

import json
import re
from contextlib import suppress
from typing import Any

from deployments.contracts.json_text import read_json
from deployments.contracts.request import RAW_GRAMMAR, Tool

_PARAMETERS: dict[str, Any] = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole raw input."}},
    "required": ["input"],
}

MAX_GRAMMAR_CHARACTERS = 2**20
_MAX_OPENING_CHARACTERS = 200
_HIGH, _ANY = r"\\u[dD][89abAB][0-9a-fA-F]{2}", r"\\u[0-9a-fA-F]{4}"
_TOKEN = re.compile(rf'{_HIGH}\\u[dD][c-fC-F][0-9a-fA-F]{{2}}|{_ANY}|\\.|"', re.DOTALL)
_UNFINISHED = re.compile(rf"(?:{_HIGH})?(?:\\(?:u[0-9a-fA-F]{{0,3}})?)?")


def custom_tool(name: str, description: str, syntax: str, definition: str, param: str | None = None) -> Tool:
    """`definition` is that of the input's grammar, and empty if it has none."""
    if not definition:
        return Tool(name, description, _PARAMETERS, param=param)
    about = f"{description}\n\n`input` must follow this {syntax} grammar:\n{definition}"
    return Tool(name, about, _PARAMETERS | {RAW_GRAMMAR: {"syntax": syntax, "definition": definition}}, param=param)


def as_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def _unescaped(escape: str) -> str:
    try:
        text: str = read_json(f'"{escape}"')
    except ValueError:
        return escape
    return text


class RawInput:
    """Extracts the value of one string parameter from a call's arguments while they stream."""

    def __init__(self, key: str = "input") -> None:
        self._key = key
        self._opening = re.compile(rf'\s*\{{\s*"{key}"\s*:\s*"')
        self._head: list[str] = []
        self._head_size = 0
        self._tail = ""
        self._is_open = False
        self._is_closed = False

    def feed(self, text: str) -> str:
        if self._is_closed:
            return ""
        if not self._is_open:
            self._head.append(text)
            may_open, self._head_size = self._head_size < _MAX_OPENING_CHARACTERS, self._head_size + len(text)
            if not may_open or not (opening := self._opening.match("".join(self._head))):
                return ""
            self._is_open, text = True, opening.string[opening.end() :]
        return self._decode(self._tail + text)

    def finish(self) -> str:
        """Returns the text if the arguments did not begin with the expected key.

        That is the key's value, or else the only string among the arguments, or else the arguments as they were
        written.
        """
        if self._is_open:
            return ""
        text = "".join(self._head)
        with suppress(ValueError):
            if isinstance(value := read_json(text), dict):
                strings = [item for item in value.values() if isinstance(item, str)]
                found = value.get(self._key, strings[0] if len(strings) == 1 else None if value else "")
                return found if isinstance(found, str) else text
        return text

    def _decode(self, text: str) -> str:
        pieces, position, self._tail = [], 0, ""
        for token in _TOKEN.finditer(text):
            pieces.append(text[position : token.start()])
            if token[0] == '"':
                self._is_closed = True
                return "".join(pieces)
            if _UNFINISHED.fullmatch(text, token.start()):
                self._tail = text[token.start() :]
                return "".join(pieces)
            pieces.append(_unescaped(token[0]))
            position = token.end()
        rest = text[position:]
        self._tail = "\\" if rest.endswith("\\") else ""
        return "".join(pieces) + rest.removesuffix("\\")
