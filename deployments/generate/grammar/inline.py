"""The grammar of a reply in which reasoning, the answer and calls follow each other in one text."""

from deployments.contracts.prompt import Prompt
from deployments.generate.grammar.calls import CallGrammar
from deployments.generate.grammar.formats import (
    Format,
    MarkerFormats,
    differing_from,
    either,
    optional,
    regex,
    sequence,
)
from deployments.model.loading import Model

_LONGEST_BEGINNING = 40


class InlineGrammar:
    def __init__(self, model: Model, prompt: Prompt) -> None:
        self._markers = MarkerFormats(model.control_tokens)
        self._family = model.family
        self._syntax = model.calls
        self._calls = CallGrammar(model.calls, self._markers, prompt.constraints)
        self._reasoning = model.family.reasoning if prompt.start in ("either", "reasoning") else None
        self._prompt = prompt
        self._constraints = prompt.constraints

    def build(self, arguments: dict[str, Format] | None, answer: Format | None) -> Format:
        """Build the format of the whole reply.

        `arguments` has the format of each tool that may be called, or is None to leave calls unconstrained. `answer` is
        None if the answer is unconstrained.
        """
        calls = self._framed(None, self._calls.forced(arguments)) if arguments else None
        if calls and self._constraints.must_call:
            return self._after_reasoning(calls, None)
        if answer is not None:
            return self._after_reasoning(calls, self._framed(answer, None))
        if self._reasoning and arguments and self._syntax.trigger is None:
            return self._after_reasoning(calls, self._free(arguments, [self._reasoning.opener]))
        if self._reasoning is None or self._constraints.reasoning_budget is None:
            return self._free(arguments, [])  # Reasoning is as free as any other text.
        return self._after_reasoning(calls, self._free(arguments, [self._reasoning.opener]))

    def _framed(self, answer: Format | None, calls: Format | None) -> Format:
        """Allow the family's text around an answer. Some families write it before calls too."""
        family = self._family
        opener, closer, tail = (
            self._markers.perhaps(each) if self._prompt.start != "raw" else None
            for each in (family.answer.opener, family.answer.closer, family.tail)
        )
        parts = [part for part in (opener, answer, closer, calls, tail) if part]
        return sequence(*parts) if len(parts) > 1 else parts[0]

    def _after_reasoning(self, calls: Format | None, answer: Format | None) -> Format:
        body = either(*(part for part in (calls, answer) if part is not None))
        if (form := self._reasoning) is None:
            return body
        markers, trigger = self._markers, None if self._syntax.has_weak_trigger else self._syntax.trigger
        enders = [form.closer, *([trigger] if calls and trigger else [])]
        thought = markers.free(enders, self._constraints.reasoning_budget)
        closed = sequence(markers.pieces(form.closer), regex(r"\n{0,2}"), body)
        rest = sequence(thought, either(closed, calls) if calls and trigger else closed)  # A call ends reasoning too.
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
        if arguments is None or self._syntax.has_weak_trigger:
            return markers.free(without)
        if trigger is None:
            starts = self._calls.beginnings(list(arguments) or [tool.name for tool in self._prompt.tools])
            differing = regex(differing_from({start[:_LONGEST_BEGINNING] for start in starts}))
            prose = optional(sequence(differing, markers.free(without)))
            return either(self._calls.group(arguments), prose) if arguments else prose
        if not arguments:
            return markers.free([trigger, *without])
        # The parser also takes a call outside its section, where the grammar would not hold it to its schema.
        without = without + list(filter(None, [self._syntax.loose_trigger]))
        return markers.triggered(trigger, self._calls.group(arguments, skip=1), self._calls.allows_several, without)
