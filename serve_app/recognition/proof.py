"""The proof that a family fits a model: its template's own turns parse back, pass the grammar and stop."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from msgspec import structs

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.prompt import Prompt, Start
from deployments.contracts.request import Message
from deployments.families.base import Reasoning
from deployments.generate.grammar.builder import build_grammar
from deployments.generate.grammar.probe import probe
from deployments.generate.stop_tokens import end_token_ids
from deployments.model.loading import Model
from deployments.postprocess.parsed import Parsed
from serve_app.recognition.replay import parse_output, split_at_tokens
from serve_app.recognition.turns import TEXT, THOUGHT, TOOL_NAMES, TOOLS, Call, Turns, continuation, turn

_ARGUMENTS = {
    "boat": {"crew": ["Ada", "Bo"], "draught": 1.5, "flag": "NO"},
    "code": "007",
    "days": 2,
    "note": 'Say "ahoy" {\n  in Tromsø, <north> & south',
}
_CUTS = (10_000, 1, 3)


class _Sample(NamedTuple):
    what: str
    output: str
    start: Start
    calls: list[Call]


def _samples(model: Model, reasoning: Reasoning | None) -> Iterator[_Sample]:
    turns = Turns(model)
    start = turns.start

    def sample(what: str, message: Message, answered: str) -> _Sample:
        output, own_start = continuation(turns.asked, answered, model.family.reasoning, start)
        # A template that takes one call at a time has the first result after the first call.
        calls = [(call.name, json.loads(call.arguments)) for call in message.tool_calls]
        return _Sample(what, output, own_start, calls if TOOL_NAMES[1] in output else calls[:1])

    calls: list[Call] = [(TOOL_NAMES[0], _ARGUMENTS), (TOOL_NAMES[1], {"code": "12"})]
    message = turn(calls[:1] if model.is_rendered_by_library else calls, "", THOUGHT)
    yield (first := sample("calls", message, turns.answered(message)))
    message = turn([(TOOL_NAMES[0], {})], TEXT if model.calls.trigger or model.family.joint else "")
    yield sample("call without arguments", message, turns.answered(message))
    if model.is_rendered_by_library:  # It ends a past answer otherwise than the model does.
        return
    message = turn([], TEXT, THOUGHT)
    answer = sample("answer", message, turns.closed(message))
    if turns.before_end(answer.output)[1] is None:  # Some turns end only with the header of the next.
        answer = sample("answer", message, turns.answered(message))
    yield answer
    if reasoning and model.family.layout == "inline" and THOUGHT not in first.output + answer.output:
        opener = "" if start == "reasoning" else reasoning.opener + reasoning.label
        output = f"{opener}\n{THOUGHT}\n{reasoning.closer}{TEXT}{turns.end_tokens[0] if turns.end_tokens else ''}"
        yield _Sample("reasoning", output, "reasoning" if start == "reasoning" else "either", [])


def _read(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def _is_right(sample: _Sample, output: str, parsed: Parsed) -> bool:
    texts = [(parsed.reasoning or "").strip(), (parsed.content or "").strip()]
    wanted = [text if text in output else "" for text in (THOUGHT, TEXT)]
    # Some templates write the text beside a call as the plan for it.
    is_plan = bool(sample.calls) and not wanted[0] and texts == wanted[::-1]
    calls = [(call.name, _read(call.arguments)) for call in parsed.tool_calls]
    return calls == sample.calls and (texts == wanted or is_plan)


def _misreading(sample: _Sample, parsed: Parsed) -> str:
    for kind, text, wanted in (("text", parsed.content, TEXT), ("reasoning", parsed.reasoning, THOUGHT)):
        if text and text.strip() not in ("", wanted):
            return f"{text[:100]!r} comes back as {kind}"
    calls = [f"{call.name}({call.arguments})" for call in parsed.tool_calls]
    return f"{sample.output[:200]!r} comes back as {' and '.join(calls) or 'no call'}"


def _prompt(start: Start) -> Prompt:
    return Prompt(model="", sequences=[], tools=TOOLS, start=start)


def _grammar_problem(model: Model, samples: list[_Sample]) -> str | None:
    """The vocabulary here has only the samples' added tokens and single bytes, so that it compiles at once."""
    added, stop_id = model.tokenizer.added, end_token_ids(model)[0]
    taken = {stop_id, *added.values()}
    byte_ids = dict(zip(range(256), (token for token in count() if token not in taken), strict=False))
    tokens = {token: bytes([byte]) for byte, token in byte_ids.items()} | {stop_id: b"</stop>"}
    tokens |= {added[marker]: marker.encode() for marker in model.family.markers if marker in added}
    model = replace(model, spec=structs.replace(model.spec, constrain_tools=True))
    for start in dict.fromkeys(sample.start for sample in samples):
        own, replies = [sample for sample in samples if sample.start == start], []
        for sample in own:
            parts = split_at_tokens(model, sample.output)
            tokens |= {added[token]: token.encode() for token in parts[1::2]}
            ids = [
                [added[part]] if at % 2 else map(byte_ids.__getitem__, part.encode()) for at, part in enumerate(parts)
            ]
            replies.append([*(token for each in ids for token in each), stop_id])
        try:
            refusals = probe.refusals(build_grammar(model, _prompt(start)), tokens, stop_id, replies)
        except (ValueError, TimeoutError) as error:
            return f"its grammar cannot be compiled: {error}"
        for sample, reply, place in zip(own, replies, refusals, strict=True):
            if place is not None:
                text = b"".join(tokens[token] for token in reply[: place + 1]).decode(errors="replace")
                return f"its grammar refuses the template's {sample.what} at the end of {text[-80:]!r}"
    return None


def find_problem(model: Model, reasoning: Reasoning | None) -> str | None:
    """Say why the model's family does not fit it, or return None. `reasoning` is what the template shows."""
    try:
        samples = list(_samples(model, reasoning))
    except InvalidRequest as error:
        return error.message
    end_ids, stopped, unstopped = set(end_token_ids(model)), [], None
    ends = [model.tokenizer.decode([token]) for token in end_ids]
    for sample in samples:
        end = min((sample.output.index(end) for end in ends if end and end in sample.output), default=None)
        output, unstopped = sample.output[:end], unstopped or (sample.what if end is None else None)
        stopped.append(sample._replace(output=output))
        for size in _CUTS:
            parsed = parse_output(model, _prompt(sample.start), output, size, "stop")
            is_answer_lost = not sample.calls and TEXT not in output
            if end is not None and (is_answer_lost or not _is_right(sample, output, parsed)):
                return f"its parser does not read the template's {sample.what}: {_misreading(sample, parsed)}"
    if unstopped:
        return f"No stop token ends the template's {unstopped}, so the model would write on"
    return _grammar_problem(model, stopped)
