"""Describes a tool-call syntax as data.

The parser, the decoding grammar and the fallback for templates without tools are all derived from it.

Fixed text is given as a tuple of *pieces*. A piece is a marker, a word or whitespace. The parser tolerates a missing
piece, and accepts any whitespace between two pieces. The pieces `NAME` and `ID` stand for a repetition of the tool's
name, and for an id or a number that the model gives its call.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Pieces = tuple[str, ...]
Typing = Literal["schema", "string", "json", "number", "boolean", "object", "array", "null"]

NAME, ID, KEY, ARGUMENTS = "{name}", "{id}", "{key}", "{arguments}"

_DISTINCT = re.compile(r"[<\[◁].{2}")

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
    name_key: str | None = "name"
    """With None, the name is itself the key of the arguments: `{"f": {"a": "x"}}`."""
    shape: str | None = None
    """The exact text with `{name}`, `{arguments}` and `{id}` in it, if it has other keys, order or spacing."""

    @property
    def text(self) -> str:
        if self.name_key is None:
            return self.shape or f'{{"{NAME}": {ARGUMENTS}}}'
        return self.shape or f'{{"{self.name_key}": "{NAME}", "{self.key}": {ARGUMENTS}}}'


@dataclass(frozen=True, kw_only=True)
class TaggedArguments:
    """The name is followed by each argument between tags, with its value unescaped: `<parameter=a>x</parameter>`."""

    style: Literal["qwen_xml", "glm_xml", "deepseek_xml"] | None = None
    """xgrammar's name for the form. Without one, Baton builds the grammar from the other fields."""
    before_key: str
    after_key: str
    before_value: Mapping[str, Typing] = field(default_factory=dict)
    """The markers that may open a value, and what each says about its type. With none, the schema decides."""
    after_value: str
    """It may repeat the key as `{key}`."""
    frame: str = ""
    """The whitespace on both sides of a value."""
    item_key: str | None = None
    """If objects and arrays are written as further tags, the key of an array's items."""
    literals: Literal["json", "python"] = "json"
    """Otherwise, how they are written."""
    wrapper: tuple[str, str] | None = None
    """What may enclose a string, such as `<![CDATA[` and `]]>`."""

    def closer(self, key: str) -> str:
        return self.after_value.replace(KEY, key)


@dataclass(frozen=True)
class BareArguments:
    """The name is followed by an object with bare keys and raw strings between quote markers: `{a:<|"|>x<|"|>}`."""

    quote: str
    quotes_all: bool = False
    """Whether the template quotes values of every type."""


@dataclass(frozen=True)
class PythonArguments:
    """The name is followed by keyword arguments, whose values are literals of Python or JSON: `(a="x", n=None)`."""

    quotes_all: bool = False
    """Whether the template quotes values of every type, and escapes nothing."""


Arguments = JsonArguments | Envelope | TaggedArguments | BareArguments | PythonArguments


def is_marker(piece: str) -> bool:
    """Whether a piece stands out in running text, as whitespace, a variable or a bracket does not."""
    return piece not in (NAME, ID) and bool(piece.strip(" \t\r\n[]{}(),"))


def is_tag(piece: str) -> bool:
    return is_marker(piece) and not piece[0].isalnum()


@dataclass(frozen=True, kw_only=True)
class Calls:
    """How a family writes tool calls. One call is `opening`, the name, `after_name`, the arguments and `closing`."""

    opening: Pieces
    """The pieces before the name."""
    after_name: Pieces = ()
    arguments: Arguments = field(default_factory=JsonArguments)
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
    announcers: Pieces = ()
    """Markers that may come before a call that needs none. With one, such a call can follow text."""

    @property
    def trigger(self) -> str | None:
        """The marker that begins calls in running text. Without one, calls can only begin the reply."""
        pieces = self.section[0] if self.section else self.opening
        return pieces[0] if pieces and is_marker(pieces[0]) else None

    @property
    def has_weak_trigger(self) -> bool:
        """Whether the trigger could also be ordinary text, as a word, a code fence or a lone `<` could."""
        return self.trigger is not None and not _DISTINCT.search(self.trigger)

    @property
    def openers(self) -> Pieces:
        """The spellings of the marker that begins one call."""
        return self.spellings(*filter(is_marker, self.opening[:1]))

    @property
    def closers(self) -> Pieces:
        """The spellings of the markers that end a call and its section, in their order."""
        return self.spellings(*filter(is_marker, self.closing + (self.section[1] if self.section else ())))

    @property
    def loose_trigger(self) -> str | None:
        """The marker that begins a call even where the model left its section's opener out."""
        first = self.opening[0] if self.section and self.opening else ""
        return first if is_tag(first) else None

    def spellings(self, *pieces: str) -> Pieces:
        """The given pieces without those that are whitespace, and with their aliases."""
        return tuple(form for piece in pieces if piece.strip() for form in (piece, *self.aliases.get(piece, ())))
