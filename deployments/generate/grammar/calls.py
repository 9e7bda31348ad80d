"""The grammar of a family's tool calls, around the formats of their arguments."""

import json
from itertools import takewhile

from deployments.contracts.request import Constraints
from deployments.families.calls import ARGUMENTS, ID, NAME, NINE_CHARACTERS, Calls, Envelope, Pieces, id_in_name
from deployments.families.spelling import VARIABLES, spell_calls
from deployments.generate.grammar.formats import (
    Format,
    MarkerFormats,
    either,
    optional,
    regex,
    repeated,
    sequence,
    text,
)

_ANY_ID = "[A-Za-z0-9_.:-]{1,64}"
_ENVELOPE_START = 7


class CallGrammar:
    def __init__(self, syntax: Calls, markers: MarkerFormats, constraints: Constraints) -> None:
        self._syntax = syntax
        self._markers = markers
        self.allows_several = constraints.parallel_calls and constraints.tool_choice != "named"

    def beginnings(self, names: list[str]) -> set[str]:
        """For a syntax without a trigger, the texts with which a reply shows that it is a call."""
        if isinstance(self._syntax.arguments, Envelope):
            return {spell_calls(self._syntax, [(name, {})])[:_ENVELOPE_START] for name in names}
        texts = {name: spell_calls(self._syntax, [(name, {})]) for name in names}
        return {spelled[: spelled.index(name) + len(name) + 1] for name, spelled in texts.items()}

    def forced(self, arguments: dict[str, Format]) -> Format:
        """One call or more, with nothing else between them."""
        syntax, group = self._syntax, self.group(arguments)
        holds_all = syntax.section is not None and syntax.per_section == "many"
        return sequence(regex(r"\n{0,2}") if syntax.trigger else None, group, None if holds_all else self._more(group))

    def group(self, arguments: dict[str, Format], skip: int = 0) -> Format:
        """The format of a section of calls, or of one call if there are no sections, less its first `skip` pieces."""
        syntax = self._syntax
        if syntax.section is None:
            return self._call(syntax.opening[skip:], arguments)
        call = self._call(syntax.opening, arguments)
        calls = sequence(call, self._more(call) if syntax.per_section == "many" else None)
        return sequence(self._pieces(syntax.section[0][skip:]), calls, self._pieces(syntax.section[1]))

    def _more(self, item: Format) -> Format | None:
        separator = self._syntax.separator
        if separator is None or not self.allows_several:
            return None
        return repeated(sequence(self._markers.spelled(separator) if separator else None, item))

    def _call(self, opening: Pieces, arguments: dict[str, Format]) -> Format:
        """What does not repeat the name is written once for all tools."""
        head = tuple(takewhile(NAME.__ne__, opening))
        own_closing, closing = (
            (self._syntax.closing, ()) if NAME in self._syntax.closing else ((), self._syntax.closing)
        )
        bodies = [
            sequence(self._pieces(opening[len(head) :], name), self._body(name, value), self._pieces(own_closing, name))
            for name, value in arguments.items()
        ]
        return sequence(self._pieces(head), either(*bodies), self._pieces(closing))

    def _pieces(self, pieces: Pieces, name: str = "") -> Format | None:
        variables = {NAME: text(name), ID: self._id()}
        return sequence(*(variables.get(piece) or self._markers.pieces(piece) for piece in pieces)) if pieces else None

    def _id(self) -> Format:
        return regex(NINE_CHARACTERS.pattern if self._syntax.ids == "nine_characters" else _ANY_ID)

    def _body(self, name: str, arguments: Format) -> Format:
        syntax = self._syntax
        if isinstance(form := syntax.arguments, Envelope):
            variables = {NAME: text(json.dumps(name, ensure_ascii=False)[1:-1]), ID: self._id(), ARGUMENTS: arguments}
            parts = [variables.get(part) or text(part) for part in VARIABLES.split(form.text[:-1]) if part]
            late_id = optional(regex(f', "id": "{NINE_CHARACTERS.pattern}"')) if form.with_id else None
            return sequence(*parts, late_id, text("}"))
        header = sequence(text(id_in_name(name, "")), regex("[0-9]{1,6}")) if syntax.ids == "in_name" else text(name)
        if syntax.id_marker:
            header = sequence(
                header, optional(sequence(self._markers.pieces(syntax.id_marker), regex(NINE_CHARACTERS.pattern)))
            )
        return sequence(header, self._pieces(syntax.after_name, name), arguments)
