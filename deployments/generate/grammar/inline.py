"""The grammar of a reply in which reasoning, the answer and calls follow each other in one text."""

import json
import re

from deployments.contracts.prompt import Prompt
from deployments.families.calls import NINE_CHARACTERS, Envelope, id_in_name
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
from deployments.model.loading import Model

_ENVELOPE_START = '{"name"'


def _differing_from(start: str) -> Format:
    """Match a text up to the first character in which it differs from `start`."""
    return regex("|".join(f"{re.escape(start[:at])}[^{re.escape(start[at])}]" for at in range(len(start))))


class InlineGrammar:
    def __init__(self, model: Model, prompt: Prompt) -> None:
        self._markers = MarkerFormats(model.control_tokens)
        self._syntax = model.calls
        self._reasoning = model.family.reasoning if prompt.start in ("either", "reasoning") else None
        self._prompt = prompt
        self._constraints = prompt.constraints
        self._several = prompt.constraints.parallel_calls and prompt.constraints.tool_choice != "named"

    def build(self, arguments: dict[str, Format] | None, answer: Format | None) -> Format:
        """Build the format of the whole reply.

        `arguments` has the format of each tool that may be called, or is None to leave calls unconstrained. `answer` is
        None if the answer is unconstrained.
        """
        if arguments and self._constraints.must_call:
            return self._after_reasoning(self._forced(arguments), None)
        if answer is not None:
            return self._after_reasoning(self._forced(arguments) if arguments else None, answer)
        if self._reasoning is None or self._constraints.reasoning_budget is None:
            return self._free(arguments, [])  # Reasoning is as free as any other text.
        free = self._free(arguments, [self._reasoning.opener])
        return self._after_reasoning(self._forced(arguments) if arguments else None, free)

    def _after_reasoning(self, calls: Format | None, answer: Format | None) -> Format:
        body = either(*(part for part in (calls, answer) if part is not None))
        if (form := self._reasoning) is None:
            return body
        markers, trigger = self._markers, self._syntax.trigger
        enders = [form.closer, *([trigger] if calls and trigger else [])]
        thought = markers.free(enders, self._constraints.reasoning_budget)
        closed = sequence(markers.pieces(form.closer), regex(r"\n{0,2}"), body)
        rest = sequence(thought, either(closed, calls) if calls else closed)  # A call ends reasoning too.
        if self._prompt.start == "either":
            return either(
                body,
                sequence(markers.pieces("\n", form.opener, *filter(None, [form.label, form.label and "\n"])), rest),
            )
        # The parser takes an object or array that skips the open reasoning as the answer.
        schema = answer.get("json_schema") if answer and answer["type"] == "json_schema" else None
        is_container = isinstance(schema, dict) and schema.get("type") in ("object", "array")
        return either(rest, answer) if answer and is_container else rest

    def _free(self, arguments: dict[str, Format] | None, without: list[str]) -> Format:
        markers, trigger = self._markers, self._syntax.trigger
        if arguments is None:
            return markers.free(without)
        if trigger is None:
            prose = optional(sequence(_differing_from(_ENVELOPE_START), markers.free(without)))
            return either(self._group(arguments), prose) if arguments else prose
        if not arguments:
            return markers.free([trigger, *without])
        # The parser also takes a call outside its section, where the grammar would not hold it to its schema.
        loose = list(self._syntax.opening[:1]) if self._syntax.section else []
        return markers.triggered(trigger, self._group(arguments, skip=1), self._several, without + loose)

    def _forced(self, arguments: dict[str, Format]) -> Format:
        syntax, group = self._syntax, self._group(arguments)
        holds_all = syntax.section is not None and syntax.per_section == "many"
        more = None if holds_all else self._more(group)
        return sequence(regex(r"\n{0,2}") if syntax.trigger else None, group, more)

    def _more(self, item: Format) -> Format | None:
        separator = self._syntax.separator
        if separator is None or not self._several:
            return None
        return repeated(sequence(self._markers.pieces(separator) if separator else None, item))

    def _group(self, arguments: dict[str, Format], skip: int = 0) -> Format:
        """The format of a section of calls, or of one call if there are no sections, less its first `skip` pieces."""
        syntax, pieces = self._syntax, self._markers.pieces
        bodies = either(*(self._body(name, value) for name, value in arguments.items()))
        if syntax.section is None:
            return self._between(syntax.opening[skip:], bodies, syntax.closing)
        call = self._between(syntax.opening, bodies, syntax.closing)
        calls = sequence(call, self._more(call) if syntax.per_section == "many" else None)
        return sequence(self._between(syntax.section[0][skip:], calls, ()), pieces(*syntax.section[1]))

    def _between(self, before: tuple[str, ...], content: Format, after: tuple[str, ...]) -> Format:
        pieces = self._markers.pieces
        return sequence(pieces(*before) if before else None, content, pieces(*after) if after else None)

    def _body(self, name: str, arguments: Format) -> Format:
        syntax = self._syntax
        if isinstance(form := syntax.arguments, Envelope):
            head = text(f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{form.key}": ')
            return sequence(
                head,
                arguments,
                optional(regex(f', "id": "{NINE_CHARACTERS.pattern}"')) if form.with_id else None,
                text("}"),
            )
        header = sequence(text(id_in_name(name, "")), regex("[0-9]{1,6}")) if syntax.ids == "in_name" else text(name)
        if syntax.id_marker:
            header = sequence(
                header, optional(sequence(self._markers.pieces(syntax.id_marker), regex(NINE_CHARACTERS.pattern)))
            )
        return sequence(header, self._between(syntax.after_name, arguments, ()))
