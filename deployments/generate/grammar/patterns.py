r"""Rewrites a regular expression or a Lark grammar for a text, so that it matches that text inside a JSON string.

xgrammar matches both against the characters that the model writes. In JSON those are `\"` for a quote and `\n` for a
newline, so without this a string with a pattern could hold neither.
"""

import json
import re
import warnings
from functools import lru_cache

ANY_CHARACTER = r'(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})'
ANY_TEXT = f"(?:{ANY_CHARACTER}+)?"
"""In a schema, xgrammar needs 100 ms for each token's mask if this is written with `*`, and 2 ms with `+`."""
MAX_COUNTED = 32
"""A count of characters that may be escapes is as slow as `*`, so only a count this short is enforced."""
WITH_ESCAPES = "ö{0}"
"""Matches nothing. xgrammar takes the backslash out of a schema's pattern, unless that has a letter outside ASCII."""

_PIECE = re.compile(
    r"""(?P<group>\(\?:|\(\?P?<[A-Za-z_]\w*>|\((?!\?))
    |(?P<repeat>[*+?]|\{\d+(?:,\d*)?\})\??
    |(?P<sign>[|)^$])
    |(?P<atom>\[\^?(?:[^\]\\]|\\[^pP])+\]|\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\[dDsSwWfnrtv\W_]|[^\\\[(])""",
    re.VERBOSE | re.DOTALL,
)
_SHORT_ESCAPES = '"\\\b\f\n\r\t'
_CONTROLS = [chr(code) for code in range(32) if chr(code) not in _SHORT_ESCAPES]
_PRINTABLE = [chr(code) for code in range(32, 128) if chr(code) not in _SHORT_ESCAPES]
_BEYOND_ASCII = re.compile(r"\A\[\^|\A\.|\\[sSDWux]|[^\x00-\x7f]")
_MISREAD = re.compile(r"(?:\\x..|\\u....|[^\x00-\x7f])[0-9a-fA-F]")
r"""xgrammar spells such a character with `\x`, and then takes every hexadecimal digit after it for a part of it."""

_LARK_PIECE = re.compile(
    r"""//.*|\#.*|(?P<text>"(?:[^"\\\n]|\\.)*")|/(?P<pattern>(?:[^/\\\n]|\\.)+)/(?P<flags>[imslux]*)
    |%import[ ]+common\.(?P<name>\w+)(?:[ ]*->[ ]*(?P<alias>\w+))?|%import.*|%json|%regex""",
    re.VERBOSE,
)
_COMMON = {"LF": r"\n", "CR": r"\r", "NEWLINE": r"(\r?\n)+", "WS": r"[ \t\f\r\n]+", "WS_INLINE": r"[ \t]+"}
_COMMON_WITHOUT_ESCAPES = re.compile(r"(SIGNED_)?(INT|FLOAT|NUMBER)|(HEX)?DIGIT|DECIMAL|([LU]CASE_)?LETTER|WORD|CNAME")


class Unreadable(ValueError):
    """The expression has something that xgrammar lacks or misreads, such as a lookahead or a Unicode class."""


@lru_cache(1024)
def _in_json(atom: str) -> str:
    """The spellings in JSON of the characters that one atom matches."""
    try:
        with warnings.catch_warnings(action="ignore"):
            matches = re.compile(atom, re.ASCII).fullmatch
    except re.error:
        raise Unreadable from None
    escapes = ["\\" + json.dumps(each)[1:-1].replace("\\\\", "\\\\\\") for each in _SHORT_ESCAPES if matches(each)]
    escapes += [r"\\u00[01][0-9a-fA-F]"] * any(map(matches, _CONTROLS))
    if not escapes and not _MISREAD.search(atom):
        atom = re.sub(r"\\.", lambda found: r"\u00" if found[0] == r"\x" else found[0], atom)
        return "\\" + atom if atom in "{}]" else atom
    is_wide = bool(_BEYOND_ASCII.search(atom))
    plain = "".join("\\" * (each in "[]^-") + each for each in _PRINTABLE if bool(matches(each)) != is_wide)
    if is_wide:
        plain = rf'^{plain}"\\\x00-\x1f'  # No letter may follow `\x1f`.
    return "(?:" + "|".join([f"[{plain}]"] * bool(plain) + escapes) + ")"


def _fast_repeat(repeat: str) -> str:
    """What stands for a repeat of something that matches most characters. A long count is given up."""
    counts = repeat.strip("{}").split(",")
    if not repeat.startswith("{") or float(counts[-1] or "inf") <= MAX_COUNTED:
        return repeat
    return "+" if float(counts[0]) else "*"


def _branches(pattern: str, is_in_schema: bool) -> list[list[str]]:
    """The pieces of each alternative at the top of a pattern, with its atoms rewritten."""
    branches: list[list[str]] = [[]]
    open_groups: list[int] = []
    position = repeated_from = 0
    last_wide = -1
    while position < len(pattern):
        if (piece := _PIECE.match(pattern, position)) is None or (piece["sign"] == ")" and not open_groups):
            raise Unreadable
        position, sign, pieces = piece.end(), piece["sign"], branches[-1]
        if sign == "|" and not open_groups:
            branches.append([])
            repeated_from, last_wide = 0, -1
        elif piece["repeat"] and is_in_schema and last_wide >= repeated_from:
            if (repeat := _fast_repeat(piece["repeat"])) == "*":
                pieces[repeated_from], repeat = "(?:" + pieces[repeated_from], "+)?"
            pieces.append(repeat)
        else:
            repeated_from = open_groups.pop() if sign == ")" else len(pieces)
            open_groups += [len(pieces)] * bool(piece["group"])
            pieces.append("(?:" if piece["group"] else piece["repeat"] or sign or _in_json(piece["atom"]))
            last_wide = len(pieces) - 1 if pieces[-1].startswith("(?:[^") else last_wide
    return branches


def whole_in_json(pattern: str, is_in_schema: bool = False) -> str:
    """A pattern for the whole content of a JSON string. One that `is_in_schema` need only match a part of a string."""
    wholes = []
    for pieces in _branches(pattern, is_in_schema):
        starts, ends = pieces[:1] == ["^"], pieces[-1:] == ["$"]
        if {"^", "$"} & set(inner := pieces[starts : len(pieces) - ends]):
            raise Unreadable
        before, after = (ANY_TEXT * (is_in_schema and not anchored) for anchored in (starts, ends))
        wholes.append(before + "".join(inner) + after)
    return f"(?:{'|'.join(wholes)})"


def with_an_escape(most: int | None) -> str:
    """A pattern for the strings that xgrammar's own `maxLength` forbids. Their length is held until the first escape.

    xgrammar counts quickly only the characters of this very class, and only up to a fixed character.
    """
    before = r'[^"\\\r\n]' + ("*" if most is None else f"{{0,{most - 1}}}")
    after = f"{ANY_CHARACTER}{{0,{most - 1}}}" if most is not None and most <= MAX_COUNTED else ANY_TEXT
    return rf'^{WITH_ESCAPES}{before}\\(?:["\\/bfnrt]|u[0-9a-fA-F]{{4}}){after}$'


def _lark_piece(piece: re.Match[str]) -> str:
    def terminal(pattern: str) -> str:
        return (
            "/" + re.sub(r"\\.|/", lambda found: r"\/" if found[0] == "/" else found[0], whole_in_json(pattern)) + "/"
        )

    if piece["text"]:
        try:
            return json.dumps(json.dumps(json.loads(piece["text"]), ensure_ascii=False)[1:-1], ensure_ascii=False)
        except ValueError:
            raise Unreadable from None
    if piece["pattern"] and not piece["flags"]:
        return terminal(piece["pattern"])
    if piece["name"] in _COMMON:
        return f"{piece['alias'] or piece['name']}: {terminal(_COMMON[piece['name']])}"
    if piece[0].startswith(("//", "#")) or _COMMON_WITHOUT_ESCAPES.fullmatch(piece["name"] or ""):
        return piece[0]
    raise Unreadable


def lark_in_json(grammar: str) -> str:
    """A Lark grammar for the content of a JSON string."""
    if re.search(r'"\s*\.\.\s*"', grammar):  # A range of characters may include a quote.
        grammar = re.sub(r'"([0-9A-Za-z])"\s*\.\.\s*"([0-9A-Za-z])"', r"/[\1-\2]/", grammar)
    return _LARK_PIECE.sub(_lark_piece, grammar)
