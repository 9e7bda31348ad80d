"""Derives a family from a chat template, by having it write turns that differ in one thing."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Message
from deployments.families.base import Answer, Family, Reasoning
from deployments.families.calls import BareArguments, Calls, Pieces, TaggedArguments, id_in_name
from deployments.families.plain import FAMILY as PLAIN
from deployments.model.loading import Model
from serve_app.recognition.calls import SAMPLE, read_calls
from serve_app.recognition.pieces import GAP, Splitter, common_end, marker_tokens, trimmed
from serve_app.recognition.reasoning import mentioned_reasoning, stripped_reasoning, written_reasoning
from serve_app.recognition.tags import KEYS, VALUES
from serve_app.recognition.turns import CALL_IDS, TEXT, THOUGHT, TOOL_NAMES, Call, Turns, continuation, turn

_ONE_CALL: list[Call] = [(TOOL_NAMES[0], {KEYS[0]: VALUES[0]})]
_TWO_CALLS: list[Call] = [(name, SAMPLE) for name in TOOL_NAMES]
_LONG_IDS = ("call_0123456789abcdef", "call_fedcba9876543210")
_VARYING = re.compile("|".join(map(re.escape, (THOUGHT, TEXT, *TOOL_NAMES, *KEYS, *VALUES, *CALL_IDS))))


class Derivation:
    """`model` must have the family `plain`. Each fact is worked out when it is first needed."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._added = model.tokenizer.added
        self._turns = Turns(model)
        self.sources: dict[str, str] = {}
        """Where each field of the family came from."""

    def family(self) -> Family:
        """Raises `Unreadable` if the calls cannot be described."""
        calls = read_calls(self._write, self._splitter, "".join(self._joint))
        try:
            self._turns.answered(turn(_ONE_CALL, ids=_LONG_IDS))
        except InvalidRequest:
            calls = replace(calls, ids="nine_characters")
        self.sources["calls"] = "the template's turns with one call and with two, and with values of each type"
        family = self.with_calls("derived", calls)
        if self._sorts_arguments():
            self.sources["property_orders"] = "the order in which the template writes arguments"
            family = replace(family, property_orders={"sort": "alphabetical"})
        return family

    def with_calls(self, name: str, calls: Calls, reasoning: Reasoning | None = None) -> Family:
        """A family with a given call syntax, and with all else that the template shows."""
        answer, tail = self._answer_and_tail
        family = Family(
            name=name,
            end_tokens=self._end_tokens,
            layout="messages" if self._joint else "inline",
            joint=self._joint,
            reasoning=reasoning or self.reasoning,
            answer=answer,
            tail=tail,
            calls=calls,
        )
        if self._joint:
            self.sources["layout"] = self.sources["joint"] = "the assistant's header, which recurs within a turn"
        self.sources |= dict.fromkeys(("answer", "tail"), "the text around an answer in the template's turn")
        return self._with_tokens(family)

    def fallback(self) -> Family:
        """Calls in the Hermes form, which Baton asks for itself. They stand in the answer's text."""
        family = self.with_calls(PLAIN.name, PLAIN.calls)
        self.sources["calls"] = "the Hermes form, which Baton asks for in the system text"
        return replace(family, call_tokens=PLAIN.call_tokens)

    @cached_property
    def reasoning(self) -> Reasoning | None:
        for text in self._thinking_turns:
            if found := written_reasoning(self._turns.asked, text, self._splitter, self._added):
                self.sources["reasoning"] = "the template's turn with reasoning"
                ends_message = self._joint and self._joint[0] in found.closer
                return replace(found, closer=self._joint[0]) if ends_message else found
        self.sources["reasoning"] = "markers that the template names"
        return mentioned_reasoning(self._model, self._turns.prompt) or stripped_reasoning(self._model, self._turns)

    @cached_property
    def _thinking_turns(self) -> list[str]:
        return [self._turns.answered(turn(_ONE_CALL, "", THOUGHT)), self._turns.closed(turn([], TEXT, THOUGHT))]

    @cached_property
    def _splitter(self) -> Splitter:
        texts = [self._turns.answered(turn(_ONE_CALL, TEXT, THOUGHT)), self._thinking_turns[0]]
        fullest = next((text for text in texts if THOUGHT in text), texts[0])
        sample = self._turns.before_end(fullest.removeprefix(self._turns.asked))[0]
        sample = sample.replace("".join(self._joint) or GAP, GAP)
        return Splitter(self._added, _VARYING.sub(GAP, sample))

    @cached_property
    def _joint(self) -> Pieces:
        """If the header that the generation prompt adds recurs within a turn, each part is a message of its own."""
        header = self._turns.asked.removeprefix(self._turns.closed()).strip()
        if not (tokens := marker_tokens(self._added, header)):
            return ()
        # The prompt may go on to open the first message, so the header is tried up to each of its tokens too.
        starts = {found.start() for token in tokens for found in re.finditer(re.escape(token), header)}
        cuts = [len(header), *sorted(starts - {min(starts)}, reverse=True)]
        for text in (*self._thinking_turns, self._turns.answered(turn(_TWO_CALLS, TEXT))):
            first = _VARYING.search(text)
            last = max(text.rfind(part) for part in (TEXT, *TOOL_NAMES[:1], VALUES[0]))
            inside = self._turns.before_end(text[first.end() : last] if first else "")[0]
            for cut in cuts:
                before, found, _ = inside.partition(header[:cut])
                if found and (end := marker_tokens(self._added, before)[-1:]):
                    between = before.rpartition(end[0])[2] + found
                    return (end[0], *Splitter(self._added, "").split(between))
        return ()

    @cached_property
    def _end_tokens(self) -> tuple[str, ...]:
        """The tokens that end an answer and a turn of calls. They are added to those that `Turns` cuts at."""
        turns, found = self._turns, []
        closed, followed = (text(turn([], TEXT)).partition(TEXT)[2] for text in (turns.closed, turns.answered))
        found += [end for text in (closed, followed) if (end := turns.before_end(text)[1])]
        found = found or self._possible_ends(closed)[-1:] or self._possible_ends(followed)[:1]
        turns.end_tokens += found
        calls, _, after = turns.answered(turn(_TWO_CALLS)).rpartition(VALUES[1])
        if end := turns.before_end(after)[1] if calls else None:
            found.append(end)
        elif calls:
            new = [token for token in self._possible_ends(after) if token not in calls.removeprefix(turns.asked)]
            found += [token for token in new if self._added[token] in self._model.tokenizer.special_ids][:1]
        turns.end_tokens += found
        self.sources["end_tokens"] = "what follows an answer, and what follows calls, in the template"
        return tuple(dict.fromkeys(found))

    def _possible_ends(self, text: str) -> list[str]:
        """A token that stands between two messages of a reply cannot end it."""
        return [token for token in marker_tokens(self._added, text) if token not in self._joint]

    def _generated(self, answered: str) -> str:
        """The part of a turn after its reasoning, which is empty or absent, and before its end token."""
        text = continuation(self._turns.asked, answered, self.reasoning, "either")[0]
        first = found.start() if (found := _VARYING.search(text)) else len(text)
        for passed in ("".join(self._joint), self.reasoning.closer if self.reasoning else ""):
            if passed and (place := text.rfind(passed, 0, first)) >= 0:
                text = text[place + len(passed) :]
                break
        text = self._turns.before_end(text)[0] if self._end_tokens else text
        return text.strip().removesuffix("".join(self._joint[:1]))

    @cached_property
    def _answer_and_tail(self) -> tuple[Answer, str]:
        opener, _, after = self._generated(self._turns.closed(turn([], TEXT))).partition(TEXT)
        closing = trimmed(self._splitter.split(after))
        if not all(piece.strip()[:1] in "<[" or marker_tokens(self._added, piece) for piece in closing):
            closing = ()  # An answer's own last word must never be dropped as a closer.
        after_calls = self._generated(self._turns.answered(turn(_ONE_CALL))).rpartition(VALUES[0])[2]
        tail = "".join(common_end(closing, trimmed(self._splitter.split(after_calls))))
        beside_calls, found, _ = self._generated(self._turns.answered(turn(_ONE_CALL, TEXT))).partition(TEXT)
        other = beside_calls.strip() if self._joint and found and beside_calls.strip() != opener.strip() else ""
        return Answer(opener.strip(), "".join(closing).removesuffix(tail).strip(), other), tail.strip()

    def _write(self, calls: list[Call]) -> str:
        with suppress(InvalidRequest):  # Some templates print only the id, which must then hold the name.
            if calls[0][0] not in (text := self._generated(self._turns.answered(turn(calls)))):
                ids = tuple(id_in_name(name, index) for index, (name, _) in enumerate(calls))
                text = self._generated(self._turns.answered(turn(calls, ids=ids)))
            answer, tail = self._answer_and_tail
            for framing in (answer.opener, answer.closer):
                text = text.removeprefix(framing).lstrip()
            return text.removesuffix(tail)
        return ""

    def _sorts_arguments(self) -> bool:
        text = self._write([(TOOL_NAMES[0], dict(reversed(SAMPLE.items())))])
        return text.find(VALUES[0]) < text.find(VALUES[1])

    def _with_tokens(self, family: Family) -> Family:
        """Sort the vocabulary's added tokens by the part that they play."""
        calls, form, reasoning = family.calls, family.calls.arguments, family.reasoning
        of_calls = [*calls.opening, *calls.after_name, *calls.closing, *(p for s in calls.section or () for p in s)]
        if not family.joint and calls.separator:
            of_calls.append(calls.separator.strip())
        if isinstance(form, TaggedArguments):
            of_calls += [form.before_key, form.after_key, *form.before_value, form.after_value]
        elif isinstance(form, BareArguments):
            of_calls.append(form.quote)
        others = [*family.answer.openers, *family.closers, *((reasoning.opener, reasoning.closer) if reasoning else ())]
        inner = {t: None for text in of_calls + others for t in marker_tokens(self._added, text) if t != text}
        call_tokens = {text: None for text in of_calls if text in self._added and text.strip() and text not in inner}
        taken = {*inner, *call_tokens, *others, *family.end_tokens}
        framing = self._turns.answered(Message("assistant", TEXT)) + self._thinking_turns[0].rpartition(VALUES[0])[2]
        found = marker_tokens(self._added, framing + "".join(family.joint))
        self.sources |= dict.fromkeys(("turn_tokens", "call_tokens", "inner_tokens"), "the vocabulary's added tokens")
        return replace(
            family,
            inner_tokens=tuple(inner),
            call_tokens=tuple(call_tokens),
            turn_tokens=tuple(token for token in dict.fromkeys(found) if token not in taken),
        )
