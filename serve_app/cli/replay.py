"""`baton replay` puts a script's tokens through the parser and the check of calls. It needs neither Ray nor weights."""

import argparse
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import msgspec

from deployments.contracts.errors import BatonError
from deployments.contracts.json_text import read_json
from deployments.contracts.prompt import Sequence
from deployments.contracts.steps import Step
from deployments.generate.stop_tokens import end_token_ids, stop_token_ids
from deployments.model.loading import Model
from deployments.postprocess.call_check import check_calls
from deployments.postprocess.choice import Choice
from deployments.postprocess.parsed import gather
from serve_app.build.resolve import examine
from serve_app.cli.client import printable
from serve_app.cli.explain import parse_lines
from serve_app.cli.model_options import model_settings
from serve_app.recording.document import recorded_call
from serve_app.recording.script import ScriptLine
from serve_app.runs.journal import live_prompt
from serve_app.settings.application import read_settings


def _lines(path: Path) -> Iterator[tuple[int, ScriptLine]]:
    try:
        rows = path.read_bytes().splitlines()
    except OSError as error:
        raise BatonError(f"{path} cannot be read: {error.strerror}.") from None
    for number, row in enumerate(rows, start=1):
        try:
            if row.strip():
                yield number, msgspec.convert(read_json(row), ScriptLine, str_keys=True)
        except ValueError as error:
            raise BatonError(f"Line {number} of {path} is not as `baton explain` writes it: {error}.") from None


@cache
def _model(settings: bytes) -> Model:
    return examine(read_settings({"models": [msgspec.json.decode(settings)]}).models[0], "vllm").model


def _count_faults(model: Model, line: ScriptLine) -> int:
    prompt = live_prompt(line.settings)
    has_stopped = line.finish_reason not in (None, "length")
    ends_with_stop = has_stopped and line.token_ids[-1] in stop_token_ids(end_token_ids(model), prompt.decoding)
    choice = Choice(model, prompt, Sequence(choice=0, packed_prompt=b"", max_tokens=len(line.token_ids)))
    events = choice.feed(Step(0, line.token_ids, "stop" if ends_with_stop else "length")).events
    assert choice.ending is not None
    parsed, failures = gather(events, choice.ending.reason), choice.ending.unread_calls
    checks = check_calls(choice.calls, prompt.constraints.callable(prompt.tools), parsed.finish_reason == "length")
    calls = map(recorded_call, parsed.tool_calls, checks)
    print(printable("\n".join(parse_lines(parsed.reasoning, parsed.content, calls, failures))))
    return failures + sum(check.is_wrong for check in checks)


def replay(options: argparse.Namespace) -> None:
    if not (lines := list(_lines(options.script))):
        raise BatonError(f"{options.script} is empty.")
    faults = 0
    for number, line in lines:
        recorded = {key: value for key, value in line.model.items() if not (options.model and key == "engine_args")}
        model = _model(msgspec.json.encode(recorded | model_settings(options)))
        print(f"== Line {number} ==")
        faults += _count_faults(model, line)
    if faults:
        raise BatonError(f"{faults} call(s) are wrong or could not be parsed.")
    print("No call is wrong.")
