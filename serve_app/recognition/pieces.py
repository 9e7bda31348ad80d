"""Splits a template's fixed text into pieces: whole markers, words, brackets and whitespace."""

import re
from collections.abc import Collection, Iterable
from typing import TypeVar

from deployments.families.calls import ID, NAME, Pieces

Parts = TypeVar("Parts", str, Pieces)

GAP = "\x01"
"""Stands for a text that varies, such as a value."""

_BREAK, _NO_BREAK = "\x02", "\x03"
_FIRST_STAND_IN = 0xF0000
_TOKEN = "[\U000f0000-\U000fffff]"
_VARIABLES = re.compile(f"({re.escape(NAME)}|{re.escape(ID)})")
_OWN_PIECE = re.compile(r"\s*\n\s*|\[/?[A-Z][A-Z_ ]+\]")
_BETWEEN_TAGS = re.compile(f"(?<=>)(?=[^>])(?!{_TOKEN})|(?<=[^<])(?<!{_TOKEN})(?=<)")
_EDGES = re.compile(r"([\s\]),]*)(.*?)([\s\[,]*)", re.DOTALL)


def marker_tokens(added: Iterable[str], text: str) -> list[str]:
    """The added tokens in a text, in their order, but for those that are only whitespace or a word."""
    found = [token for token in added if token in text and len(token.strip()) > 2 and not token.strip().isalnum()]
    return re.findall("|".join(map(re.escape, sorted(found, key=len, reverse=True))) or "(?!)", text)


def common_start(first: Parts, second: Parts) -> Parts:
    length = next((at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))
    return first[:length]


def common_end(first: Pieces, second: Pieces) -> Pieces:
    return common_start(first[::-1], second[::-1])[::-1]


def trimmed(pieces: Pieces, start: bool = True, end: bool = True) -> Pieces:
    """Without the whitespace at the start and at the end."""
    solid = [at for at, piece in enumerate(pieces) if piece.strip()]
    return pieces[solid[0] if start else 0 : solid[-1] + 1 if end else None] if solid else ()


class Splitter:
    """An added token is a marker of its own, unless it recurs in a turn that has each part only once.

    Then it is a part of several markers, as `｜DSML｜` is, and sticks to the side on which it is seen with fixed text.
    """

    def __init__(self, added: Collection[str], sample: str) -> None:
        """`sample` is a turn with reasoning, text and one call with one argument, in which `GAP` replaces each."""
        self._added = added
        found = marker_tokens(added, sample)
        stand_ins = self._stand_ins(found)
        sample = _replaced(sample, stand_ins)
        recurring = {token: stand_in for token, stand_in in stand_ins.items() if found.count(token) > 1}
        other = f"{GAP}\\n{_TOKEN[1:-1]}"
        self._sticks_left = {token for token, it in recurring.items() if re.search(f"[^>\\s{other}]{it}", sample)}
        self._sticks_right = {token for token, it in recurring.items() if re.search(f"{it}[^{other}]", sample)}

    @staticmethod
    def _stand_ins(tokens: list[str]) -> dict[str, str]:
        return {token: chr(_FIRST_STAND_IN + place) for place, token in enumerate(dict.fromkeys(tokens))}

    def split(self, text: str) -> Pieces:
        parts = _VARIABLES.split(text)
        return tuple(piece for at, part in enumerate(parts) for piece in ([part] if at % 2 else self._split(part)))

    def _split(self, text: str) -> list[str]:
        stand_ins = self._stand_ins(marker_tokens(self._added, text))
        text = _BETWEEN_TAGS.sub(_BREAK, _replaced(text, stand_ins))
        for token, stand_in in stand_ins.items():
            before = "" if token in self._sticks_left else _BREAK
            text = text.replace(stand_in, before + stand_in + (_NO_BREAK if token in self._sticks_right else _BREAK))
        text = _OWN_PIECE.sub(rf"{_BREAK}\g<0>{_BREAK}", re.sub(f"{_NO_BREAK}{_BREAK}?", "", text))
        pieces: list[str] = []
        for chunk in text.split(_BREAK):
            start, middle, end = edges.groups() if (edges := _EDGES.fullmatch(chunk)) else ("", chunk, "")
            pieces += [*re.findall(r"\s+|.", start), middle, *re.findall(r"\s+|.", end)]
        spellings = {stand_in: token for token, stand_in in stand_ins.items()}
        return [_replaced(piece, spellings) for piece in pieces if piece]


def _replaced(text: str, replacements: dict[str, str]) -> str:
    pattern = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True))) or "(?!)"
    return re.sub(pattern, lambda found: replacements[found[0]], text)
