"""atheris on every family's parser. It must not fail, and its result must not depend on how the text is cut."""

import sys

import atheris

with atheris.instrument_imports(include=["deployments"]):
    from deployments.contracts.prompt import Prompt
    from deployments.contracts.request import Constraints, Output, Tool
    from deployments.families import FAMILIES
    from deployments.postprocess.parsed import gather
    from deployments.postprocess.parser import Parser

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}, "n": {"type": ["integer", "null"]}}}
TOOLS = [Tool("f", "", SCHEMA), Tool("python", "", SCHEMA, native="python")]
SCRAPS = [
    *'{}[]",:\\\n <>=',
    "f",
    "a",
    "n",
    "```",
    "json",
    '"name"',
    '"arguments"',
    "functions.f:0",
    "to=python",
    "STOP",
]


def parse(family, prompt, pieces, reason):
    parser = Parser(family, prompt, None, lambda: b"")
    for piece in pieces:
        parser.feed(piece)
    ending = parser.finish(reason)
    return gather(parser.take(), ending)


def one(data):
    source = atheris.FuzzedDataProvider(data)
    family = source.PickValueInList(list(FAMILIES.values()))
    prompt = Prompt(
        model="m",
        sequences=[],
        tools=TOOLS if source.ConsumeIntInRange(0, 4) else [],
        start=source.PickValueInList(["either", "reasoning", "content"]),
        constraints=Constraints(
            tool_choice=source.PickValueInList(["auto", "required", "none"]), parallel_calls=source.ConsumeBool()
        ),
        output=Output(stop=["STOP"] * source.ConsumeBool()),
    )
    reason, size = source.PickValueInList(["stop", "length"]), source.ConsumeIntInRange(1, 5)
    words, text = [*family.markers, *family.calls.opening, *family.calls.closing, *SCRAPS], ""
    while source.remaining_bytes():
        text += (
            source.PickValueInList(words) if source.ConsumeIntInRange(0, 5) else source.ConsumeUnicodeNoSurrogates(4)
        )
    cut = [text[start : start + size] for start in range(0, len(text), size)]
    assert parse(family, prompt, [text], reason) == parse(family, prompt, cut, reason), (
        family.name,
        prompt,
        reason,
        size,
        text,
    )


atheris.Setup(sys.argv, one)
atheris.Fuzz()
