"""`baton explain` shows a recorded request, and writes a replay script of its reply."""

import argparse
import json
import os
import shlex
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from urllib.parse import quote

import msgspec

from deployments.contracts.errors import BatonError
from serve_app.cli.client import ask, printable
from serve_app.recording.document import RecordedCall, RecordedRound, Recording
from serve_app.recording.script import ScriptLine, script_line

_END_CHARACTERS = 2000
_LOGGED = ("key", "model", "status", "error", "cause", "sampling", "seed", "prompt_tokens", "cached_tokens", "stage_ms")


def parse_lines(
    reasoning: str | None, content: str | None, calls: Iterable[RecordedCall], failures: int
) -> Iterator[str]:
    yield from (f"{name}: {text}" for name, text in (("reasoning", reasoning), ("content", content)) if text)
    for call in calls:
        yield f"call: {call.name} {call.arguments}"
        yield f"  outcome: {call.outcome}" + (f" at {call.keyword}" if call.keyword else "")
    if failures:
        yield f"parse failures: {failures} (what began as a call went out as text)"


def _section(title: str, text: str) -> None:
    print(f"\n== {title} ==\n{printable(text)}")


def _text(options: argparse.Namespace, played: RecordedRound, token_ids: list[int]) -> str:
    text: str = ask(options, "/detokenize", {"model": played.settings.model, "tokens": token_ids}).json()["prompt"]
    return text


def _shortened(text: str) -> str:
    if (left_out := len(text) - 2 * _END_CHARACTERS) < 200:
        return text
    return f"{text[:_END_CHARACTERS]}\n[{left_out:,} more characters, which --full shows]\n{text[-_END_CHARACTERS:]}"


def _show_round(options: argparse.Namespace, recording: Recording, number: int) -> Iterator[ScriptLine]:
    played = recording.rounds[number]
    of_round = f" of round {number + 1}" if len(recording.rounds) > 1 else ""
    for place, prompt_ids in enumerate(played.prompt_ids):
        prompt = _text(options, played, prompt_ids)
        _section(f"Prompt{of_round}, {len(prompt_ids):,} tokens", prompt if options.full else _shortened(prompt))
        for choice in (choice for choice in played.choices if choice.prompt == place):
            which = (f" of choice {choice.index}" if len(played.choices) > 1 else "") + of_round
            _section(f"Raw output{which}, {len(choice.output_ids):,} tokens", _text(options, played, choice.output_ids))
            parse = parse_lines(choice.reasoning, choice.content, choice.calls, choice.parse_failures)
            _section(f"Parse{which}", "\n".join([*parse, f"finish reason: {choice.finish_reason or 'none'}"]))
            if choice.output_ids:
                yield script_line(recording, played, choice, prompt)


def _write(path: Path, lines: list[ScriptLine]) -> None:
    if not lines:
        raise BatonError("The request has no output, so there is nothing to replay.")
    try:
        with open(path, "wb", opener=partial(os.open, mode=0o600)) as file:
            file.write(msgspec.json.Encoder().encode_lines(lines))
    except OSError as error:
        raise BatonError(f"{path} cannot be written: {error.strerror}.") from None
    print(f"\nWrote {path}. Run it with: baton replay {shlex.quote(str(path))}")


def explain(options: argparse.Namespace) -> None:
    found = ask(options, f"/v1/recordings/{quote(options.id.strip(), safe='')}", key=options.key)
    recording = msgspec.json.decode(found.content, type=Recording)
    log = recording.log
    fields = {"request": log["id"], "reply": log.get("reply_id"), "api": recording.api}
    fields |= {"at": f"{datetime.fromtimestamp(log['at'], UTC):%F %T} UTC"} | {name: log.get(name) for name in _LOGGED}
    for name, value in (fields | {"message": recording.error}).items():
        if value is not None:
            print(f"{name}: {printable(value if isinstance(value, str) else json.dumps(value))}")
    lines = [line for number in range(len(recording.rounds)) for line in _show_round(options, recording, number)]
    if not recording.rounds and recording.request:
        body = json.dumps(recording.request, indent=1, ensure_ascii=False)
        _section("Request", body if options.full else _shortened(body))
    if options.script:
        _write(options.script, lines)
