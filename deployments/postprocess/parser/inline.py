"""Parses the reasoning of a reply in which reasoning, the answer and calls follow each other in one text."""

from deployments.contracts.json_text import read_json
from deployments.contracts.prompt import Prompt
from deployments.families.base import Reasoning
from deployments.postprocess.parser.answer import AnswerReader, wants_json
from deployments.postprocess.parser.json_scan import at_json, open_fence, scan_json
from deployments.postprocess.parser.parts import PartWriter
from deployments.postprocess.parser.reader import Reader, Reading


def read_reasoning(
    form: Reasoning,
    prompt: Prompt,
    reader: Reader,
    parts: PartWriter,
    answer: AnswerReader,
    call_openers: tuple[str, ...],
) -> Reading[None]:
    """Read the reasoning that the reply begins with, if any. A call ends it even without the closer."""
    enders = (form.closer, *call_openers)
    yield from reader.space()
    if (yield from reader.at(reader.markers_by_id(form.opener))) == form.opener:
        reader.skip()
        if form.label:
            yield from reader.take(form.label)
    else:
        may_be_json = wants_json(prompt) or prompt.constraints.must_call
        is_open = prompt.start == "reasoning" and not (
            may_be_json and (yield from _is_bare_json(reader, answer, enders))
        )
        reader.rewind(0)
        if not is_open:
            return
    parts.begin_reasoning()
    if (yield from answer.plain_text(parts.reasoning, enders)) == form.closer:
        reader.skip()
    parts.begin_text()


def _is_bare_json(reader: Reader, answer: AnswerReader, enders: tuple[str, ...]) -> Reading[bool]:
    """Whether the model skipped the reasoning that the prompt opened: it begins with JSON and never closes it."""
    yield from open_fence(reader)
    if not (yield from at_json(reader, "{", "[")):
        return False
    pieces: list[str] = []
    is_whole = yield from scan_json(reader, pieces.append, enders)
    text = "".join(pieces)
    if not is_whole:
        return (
            reader.is_exhausted
            and reader.was_truncated
            and text[1:].lstrip()[:1] in ('"', "{")
            and enders[0] not in text
        )
    try:
        read_json(text)
    except ValueError:
        return False
    rest: list[str] = []
    if (yield from answer.plain_text(rest.append, enders)) is not None:
        return False
    return not (reader.was_truncated and "".join(rest).strip())
