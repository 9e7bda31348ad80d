"""The grammar of a reply that is a series of messages: reasoning, then an answer, or some text and calls."""

from deployments.contracts.prompt import Prompt
from deployments.generate.grammar.calls import CallGrammar
from deployments.generate.grammar.formats import Format, MarkerFormats, either, optional, sequence
from deployments.model.loading import Model


def messages_grammar(model: Model, prompt: Prompt, arguments: dict[str, Format], answer: Format | None) -> Format:
    family, constraints, markers = model.family, prompt.constraints, MarkerFormats(model.control_tokens)
    end, joint, space = family.joint[0], markers.pieces(*family.joint), markers.pieces(" ", "\n")

    def message(body: Format, openers: tuple[str, ...] = family.answer.openers[:1]) -> Format:
        opener = sequence(space, either(*map(markers.pieces, openers))) if openers else None
        if opener and prompt.start == "content":  # The prompt may end inside the answer.
            opener = optional(opener)
        return sequence(opener, body, markers.perhaps(family.answer.closer))

    endings = [] if constraints.must_call and arguments else [message(answer or markers.free([end]))]
    if arguments:
        # Some templates write an empty message before the calls.
        text = markers.pieces("\n") if constraints.must_call or answer else markers.free([end])
        before = message(text, family.answer.openers)
        calls = CallGrammar(model.calls, markers, constraints).forced(arguments)
        closed = sequence(before, joint)
        endings.append(sequence(closed if prompt.start == "content" else optional(closed), space, calls))
    thought = None
    if (form := family.reasoning) and prompt.start != "content":
        closer = markers.pieces(form.closer) if form.closer != end else None
        thought = sequence(markers.free([form.closer, end], constraints.reasoning_budget), closer, joint)
        if prompt.start == "either":
            thought = optional(sequence(space, markers.pieces(*filter(None, (form.opener, form.label))), thought))
    return sequence(thought, either(*endings), markers.perhaps(end), markers.perhaps(family.tail))
