"""`baton parse` runs the parser on text in which markers are spelled out. It needs no weights."""

import argparse
import sys
from collections.abc import Iterable
from typing import Any, Literal

import msgspec
from pydantic import Field

from deployments.contracts.errors import BatonError, InvalidRequest
from deployments.contracts.prompt import Prompt
from deployments.contracts.request import Conversation
from deployments.contracts.steps import FinishReason
from deployments.families import FAMILIES, known_family
from deployments.model.loading import Model
from deployments.postprocess.parsed import Parsed, gather
from deployments.postprocess.parser import Parser
from deployments.preprocess.history import next_call_index
from serve_app.api.chat.reader import read_chat
from serve_app.cli.model_options import named_model
from serve_app.http.body import json_object, validated
from serve_app.recognition.replay import parse_output
from serve_app.settings.validation import Lenient


class Case(Lenient):
    """One line of input: a model's output, and what the parser must know about its request."""

    id: Any = None
    family: str | None = None
    output: str
    starts_in_reasoning: bool = False
    request: dict[str, Any] = Field(default_factory=dict)
    ended: Literal["eos", "length"] = "eos"

    def parse(self, pieces: Iterable[str]) -> Parsed:
        """Parse the output by the built-in `family`. `pieces` holds it split at any points."""
        try:
            family = FAMILIES[known_family(self.family or "")]
        except ValueError as error:
            raise InvalidRequest(f"`family` is wrong: {error}. Name one of those, or use --model.") from None
        parser = Parser(family, self._prompt(), None, self._salt)
        for piece in pieces:
            parser.feed(piece)
        ending = parser.finish("length" if self.ended == "length" else "stop")
        return gather(parser.take(), ending)

    def parse_as(self, model: Model, size: int) -> Parsed:
        ending: FinishReason = "length" if self.ended == "length" else "stop"
        return parse_output(model, self._prompt(), self.output, size, ending, self._salt)

    def _salt(self) -> bytes:
        return str(self.id).encode()

    def _prompt(self) -> Prompt:
        request = read_chat({"prompt": ""} | self.request).request("")
        [conversation] = request.inputs
        assert isinstance(conversation, Conversation)
        return Prompt(
            model="",
            sequences=[],
            output=request.output,
            constraints=request.constraints,
            tools=conversation.tools,
            start="reasoning" if self.starts_in_reasoning else "either",
            past_calls=next_call_index(conversation.messages),
        )


def parse(options: argparse.Namespace) -> None:
    """Parse each line of standard input. An invalid line is reported, and does not stop the others."""
    if not options.model and (options.family or options.chat_template or options.engine_args):
        raise InvalidRequest("--family, --chat-template and --engine-arg describe a model, so they need --model.")
    model, wrong = named_model(options).model if options.model else None, 0
    for number, line in enumerate(sys.stdin.buffer, start=1):
        if not line.strip():
            continue
        try:
            case = validated(Case, json_object(line))
            size = options.chunk or len(case.output) or 1
            pieces = (case.output[start : start + size] for start in range(0, len(case.output), size))
            parsed = case.parse_as(model, size) if model else case.parse(pieces)
        except BatonError as error:
            wrong += 1
            print(f"baton: line {number}: {error}", file=sys.stderr)
        else:
            sys.stdout.buffer.write(msgspec.json.encode({"id": case.id, **msgspec.to_builtins(parsed)}) + b"\n")
    if wrong:
        raise InvalidRequest(f"{wrong} line(s) could not be read.")
