"""A call syntax as data. The parser, the decoding grammar and the tool fallback are all derived from it.

A run of *pieces* is fixed text. A piece is a marker, a word or layout (whitespace). The parser
forgives a missing piece, and accepts any whitespace between two.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Pieces = tuple[str, ...]

NINE_CHARACTERS = re.compile("[a-zA-Z0-9]{9}")
"""A call id of the kind "nine_characters"."""


def id_in_name(name: str, index: int | str) -> str:
    """A call id of the kind "in_name"."""
    return f"functions.{name}:{index}"


@dataclass(frozen=True)
class JsonArguments:
    """After the name: `{"a": "x"}`."""


@dataclass(frozen=True)
class Envelope:
    """The name and the arguments in one object: `{"name": "f", "arguments": {"a": "x"}}`."""

    key: str = "arguments"
    with_id: bool = False


@dataclass(frozen=True, kw_only=True)
class TaggedArguments:
    """After the name, each argument between tags, its value unescaped: `<parameter=a>x</parameter>`."""

    style: Literal["qwen_xml", "glm_xml", "deepseek_xml"]
    """xgrammar's name for the form."""
    before_key: str
    after_key: str
    before_value: Mapping[str, Literal["string", "json", "schema"]] = field(default_factory=dict)
    """The markers that may open a value, and what each says about its type. With none, the schema decides."""
    after_value: str
    frame: str = ""
    """Layout on both sides of a value."""


@dataclass(frozen=True)
class BareArguments:
    """After the name, like JSON but with bare keys and raw strings between quote markers: `{a:<|"|>x<|"|>}`."""

    quote: str


@dataclass(frozen=True, kw_only=True)
class Calls:
    opening: Pieces
    """Before the name. If there are none, a call can only be the whole reply."""
    after_name: Pieces = ()
    arguments: JsonArguments | Envelope | TaggedArguments | BareArguments = field(default_factory=JsonArguments)
    closing: Pieces = ()
    section: tuple[Pieces, Pieces] | None = None
    """What opens and closes a group of calls."""
    per_section: Literal["one", "many"] = "many"
    separator: str | None = ""
    """Between two calls. None if a reply holds only one."""
    ids: Literal["none", "in_name", "nine_characters"] = "none"
    """How prompts tell calls apart. With "none", results answer calls by their order."""
    id_marker: str | None = None
    """May follow the name, with the call's id after it."""
    aliases: Mapping[str, Pieces] = field(default_factory=dict)
    """Other spellings that models use for a marker."""

    @property
    def trigger(self) -> str | None:
        """The marker that begins calls in running text."""
        pieces = self.section[0] if self.section else self.opening
        return pieces[0] if pieces else None

    def spellings(self, *pieces: str) -> Pieces:
        """The pieces that are not layout, with their aliases."""
        return tuple(form for piece in pieces if piece.strip() for form in (piece, *self.aliases.get(piece, ())))
