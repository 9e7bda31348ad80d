"""The building blocks of a structural tag, as plain JSON."""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

Format = dict[str, Any]

_MAX_WHITESPACE = 20
"""The longest run of whitespace inside JSON. It allows deep indents, but stops a model that writes nothing else."""


def sequence(*elements: Format | None) -> Format:
    return {"type": "sequence", "elements": [element for element in elements if element is not None]}


def either(*elements: Format) -> Format:
    return {"type": "or", "elements": list(elements)}


def optional(content: Format) -> Format:
    return {"type": "optional", "content": content}


def repeated(content: Format) -> Format:
    return {"type": "star", "content": content}


def text(value: str) -> Format:
    return {"type": "const_string", "value": value}


def regex(pattern: str) -> Format:
    return {"type": "regex", "pattern": pattern}


def any_text(excludes: list[str], max_tokens: int | None = None) -> Format:
    return {"type": "any_text", "excludes": excludes, "max_tokens": max_tokens}


def json_value(schema: Any, style: str = "json") -> Format:
    return {"type": "json_schema", "json_schema": schema, "style": style, "max_whitespace_cnt": _MAX_WHITESPACE}


def differing_from(starts: set[str]) -> str:
    """A pattern for a text up to the first character in which it differs from all of `starts`."""
    rests = {first: {start[1:] for start in group} for first, group in groupby(sorted(starts), lambda start: start[0])}
    deeper = [f"{re.escape(first)}({differing_from(rest)})" for first, rest in rests.items() if "" not in rest]
    return "|".join([f"[^{re.escape(''.join(rests))}]", *deeper])


class MarkerFormats:
    """Builds formats that involve markers.

    A marker that has a token of its own must be generated as that token, because the parser recognises it by id.
    """

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens

    def pieces(self, *pieces: str) -> Format:
        return sequence(*map(self._piece, pieces))

    def perhaps(self, marker: str) -> Format | None:
        """A marker that may be left out, and that may stand on a line of its own. None if the family has none."""
        return optional(self.pieces("\n", marker, "\n")) if marker else None

    def spelled(self, whole: str) -> Format:
        """A text with markers in it."""
        inside = sorted((token for token in self._tokens if token in whole), key=len, reverse=True)
        return self.pieces(*filter(None, re.split(f"({'|'.join(map(re.escape, inside)) or '(?!)'})", whole)))

    def free(self, without: Iterable[str] = (), max_tokens: int | None = None) -> Format:
        """Any text that holds none of these markers."""
        markers = list(without)
        if all(marker in self._tokens for marker in markers):
            excluded = [self._tokens[marker] for marker in markers]
            return {"type": "any_tokens", "exclude_tokens": excluded, "max_tokens": max_tokens}
        return any_text(markers, max_tokens)

    def triggered(self, trigger: str, rest: Format, again: bool, without: Iterable[str]) -> Format:
        """Any text, in which the trigger must be followed by `rest`."""
        if trigger in self._tokens:
            excluded = [self._tokens[marker] for marker in without if marker in self._tokens]
            rules = [[self._tokens[trigger], rest]]
            return {"type": "token_dispatch", "rules": rules, "loop": again, "exclude_tokens": excluded}
        return {"type": "dispatch", "rules": [[trigger, rest]], "loop": again, "excludes": list(without)}

    def _piece(self, piece: str) -> Format:
        if piece in self._tokens:
            return {"type": "token", "token": self._tokens[piece]}
        return text(piece) if piece.strip() else optional(text(piece))
