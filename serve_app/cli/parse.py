"""`baton parse` runs the parser without a model or a tokenizer, on text in which markers are spelled out."""

import argparse
import sys
from collections.abc import Iterable
from typing import Any, Literal

import msgspec
from pydantic import Field, field_validator

from deployments.contracts.errors import BatonError, InvalidRequest
from deployments.contracts.prompt import Prompt
from deployments.contracts.request import Conversation
from deployments.families import FAMILIES, known_family
from deployments.postprocess.parsed import Parsed, gather
from deployments.postprocess.parser import Parser
from deployments.preprocess.history import next_call_index
from serve_app.api.chat.reader import read_chat
from serve_app.http.body import json_object, validated
from serve_app.settings.validation import Lenient


class Case(Lenient):
    """One line of input: a model's output, and what the parser must know about its request."""

    id: Any = None
    family: str
    output: str
    starts_in_reasoning: bool = False
    request: dict[str, Any] = Field(default_factory=dict)
    ended: Literal["eos", "length"] = "eos"

    _known_family = field_validator("family")(known_family)

    def parse(self, pieces: Iterable[str]) -> Parsed:
        """Parse the output, which `pieces` holds split at any points."""
        request = read_chat({"prompt": ""} | self.request).request("")
        [conversation] = request.inputs
        assert isinstance(conversation, Conversation)
        prompt = Prompt(
            model="",
            sequences=[],
            output=request.output,
            constraints=request.constraints,
            tools=conversation.tools,
            start="reasoning" if self.starts_in_reasoning else "either",
            past_calls=next_call_index(conversation.messages),
        )
        parser = Parser(FAMILIES[self.family], prompt, None, lambda: str(self.id).encode())
        for piece in pieces:
            parser.feed(piece)
        ending = parser.finish("length" if self.ended == "length" else "stop")
        return gather(parser.take(), ending)


def parse(options: argparse.Namespace) -> None:
    """Parse each line of standard input. An invalid line is reported, and does not stop the others."""
    wrong = 0
    for number, line in enumerate(sys.stdin.buffer, start=1):
        if not line.strip():
            continue
        try:
            case = validated(Case, json_object(line))
            size = options.chunk or len(case.output) or 1
            parsed = case.parse(case.output[start : start + size] for start in range(0, len(case.output), size))
        except BatonError as error:
            wrong += 1
            print(f"baton: line {number}: {error}", file=sys.stderr)
        else:
            sys.stdout.buffer.write(msgspec.json.encode({"id": case.id, **msgspec.to_builtins(parsed)}) + b"\n")
    if wrong:
        raise InvalidRequest(f"{wrong} line(s) could not be read.")
