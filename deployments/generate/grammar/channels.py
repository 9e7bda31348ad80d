"""The grammar of a Harmony reply, a series of messages. The token that ends the last is left to the stop set."""

from deployments.contracts.prompt import Prompt
from deployments.families.harmony import CHANNEL, CONSTRAIN, END, FUNCTIONS, MESSAGE, PYTHON, START
from deployments.generate.grammar.formats import Format, MarkerFormats, either, optional, repeated, sequence, text
from deployments.model.loading import Model

_STRUCTURE = (START, END, CHANNEL, MESSAGE)


def channels_grammar(model: Model, prompt: Prompt, arguments: dict[str, Format], answer: Format | None) -> Format:
    markers, constraints = MarkerFormats(model.control_tokens), prompt.constraints
    body = answer or markers.free(_STRUCTURE)
    if prompt.start == "content" and not constraints.must_call:  # The prompt ends inside the answer.
        return body

    def message(channel: str, max_tokens: int | None = None) -> Format:
        opening = markers.pieces(CHANNEL, channel, MESSAGE)
        return sequence(opening, markers.free(_STRUCTURE, max_tokens), markers.pieces(END, START, "assistant"))

    content_type = optional(either(markers.pieces(" ", CONSTRAIN, " ", "json"), text(" json")))
    before_body = sequence(content_type, markers.pieces(MESSAGE))
    channel = sequence(markers.pieces(CHANNEL), either(text("commentary"), text("analysis")))
    endings = [] if constraints.must_call else [sequence(markers.pieces(CHANNEL, "final"), before_body, body)]

    def call(name: str, *rest: Format) -> Format:
        recipient = text(f" to={name}")
        return sequence(either(sequence(channel, recipient), sequence(recipient, channel)), *rest)

    calls = [call(FUNCTIONS + name, before_body, value) for name, value in arguments.items()]
    # gpt-oss makes one call at a time, but other models with its syntax make several.
    if calls and not model.library and constraints.parallel_calls and constraints.tool_choice != "named":
        calls = [sequence(either(*calls), repeated(sequence(markers.pieces(END, START, "assistant"), either(*calls))))]
    endings += calls
    as_code = sequence(optional(either(text(" code"), markers.pieces(" ", CONSTRAIN, "code"))), markers.pieces(MESSAGE))
    for tool in prompt.tools:
        if tool.native == PYTHON and tool.name in arguments:
            endings.append(call(PYTHON, as_code, markers.free(_STRUCTURE)))
        elif tool.native and tool.name in arguments:
            endings.append(call(tool.native, either(before_body, as_code), arguments[tool.name]))
    analysis = message("analysis", constraints.reasoning_budget)
    return sequence(
        markers.pieces(END, START, "assistant") if prompt.start == "content" else None,
        repeated(analysis) if constraints.reasoning_budget is None else optional(analysis),
        optional(message("commentary")) if answer is None and not constraints.must_call else None,
        either(*endings),
    )
