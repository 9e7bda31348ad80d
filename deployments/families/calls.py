"""Describes a tool-call syntax as data.

The parser, the decoding grammar and the fallback for templates without tools are all derived from it.

Fixed text is given as a tuple of *pieces*. A piece is a marker, a word or whitespace. The parser tolerates a missing
piece, and accepts any whitespace between two pieces.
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
    """The name is followed by a JSON object: `{"a": "x"}`."""


@dataclass(frozen=True)
class Envelope:
    """One JSON object holds both the name and the arguments: `{"name": "f", "arguments": {"a": "x"}}`."""

    key: str = "arguments"
    with_id: bool = False


@dataclass(frozen=True, kw_only=True)
class TaggedArguments:
    """The name is followed by each argument between tags, with its value unescaped: `<parameter=a>x</parameter>`."""

    style: Literal["qwen_xml", "glm_xml", "deepseek_xml"]
    """xgrammar's name for the form."""
    before_key: str
    after_key: str
    before_value: Mapping[str, Literal["string", "json", "schema"]] = field(default_factory=dict)
    """The markers that may open a value, and what each says about its type. With none, the schema decides."""
    after_value: str
    frame: str = ""
    """The whitespace on both sides of a value."""


@dataclass(frozen=True)
class BareArguments:
    """The name is followed by an object with bare keys and raw strings between quote markers: `{a:<|"|>x<|"|>}`."""

    quote: str


@dataclass(frozen=True, kw_only=True)
class Calls:
    """How a family writes tool calls. One call is `opening`, the name, `after_name`, the arguments and `closing`."""

    opening: Pieces
    """The pieces before the name. If there are none, a call can only be the whole reply."""
    after_name: Pieces = ()
    arguments: JsonArguments | Envelope | TaggedArguments | BareArguments = field(default_factory=JsonArguments)
    closing: Pieces = ()
    section: tuple[Pieces, Pieces] | None = None
    """What opens and closes a group of calls."""
    per_section: Literal["one", "many"] = "many"
    separator: str | None = ""
    """The text between two calls, or None if a reply can hold only one."""
    ids: Literal["none", "in_name", "nine_characters"] = "none"
    """How prompts tell calls apart. With "none", results answer calls by their order."""
    id_marker: str | None = None
    """A marker that may follow the name, and is itself followed by the call's id."""
    aliases: Mapping[str, Pieces] = field(default_factory=dict)
    """Other spellings that models use for a marker."""

    @property
    def trigger(self) -> str | None:
        """The marker that begins calls in running text."""
        pieces = self.section[0] if self.section else self.opening
        return pieces[0] if pieces else None

    def spellings(self, *pieces: str) -> Pieces:
        """The given pieces without those that are whitespace, and with their aliases."""
        return tuple(form for piece in pieces if piece.strip() for form in (piece, *self.aliases.get(piece, ())))
