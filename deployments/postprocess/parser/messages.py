"""Parses a reply that is a series of messages, each of which holds reasoning, the answer or calls."""

from deployments.contracts.prompt import Prompt
from deployments.families.base import Family
from deployments.postprocess.parser.answer import AnswerReader
from deployments.postprocess.parser.calls import CallReader
from deployments.postprocess.parser.parts import PartWriter
from deployments.postprocess.parser.reader import Reader, Reading


def read_messages(
    family: Family, prompt: Prompt, reader: Reader, parts: PartWriter, answer: AnswerReader, calls: CallReader | None
) -> Reading[None]:
    reasoning, (end, *header) = family.reasoning, family.joint
    is_reasoning, is_answer = prompt.start == "reasoning", prompt.start == "content"
    while True:
        start = reader.position
        yield from reader.space()
        if reader.is_exhausted:
            return
        if reasoning and (is_reasoning or (yield from reader.take(reasoning.opener))):
            if reasoning.label and not is_reasoning:
                yield from reader.take(reasoning.label)
            parts.begin_reasoning()
            if (yield from answer.plain_text(parts.reasoning, (reasoning.closer, end))) not in (end, None):
                reader.skip()
            parts.begin_text()
            is_reasoning = False
        elif (yield from answer.take_opener()):
            parts.begin_text()
            yield from answer.read((end,))
        elif is_answer or not (calls and (yield from calls.read_here())):
            reader.rewind(start)
            yield from answer.read((end,))
        is_answer = False
        if (yield from reader.take(end)):
            for piece in filter(str.strip, header):
                yield from reader.space()
                yield from reader.take(piece)
