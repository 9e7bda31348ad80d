"""A recording, as the store keeps it and the routes show it. A later release may add fields, and must read these."""

from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from deployments.contracts.events import CheckedCall, Finish, PartStart
from deployments.contracts.json_text import read_json
from deployments.contracts.model import ModelSpec
from deployments.contracts.request import ToolCall
from deployments.postprocess.parsed import gather
from serve_app.discovery.catalogue import Catalogue
from serve_app.runs.format_1 import StoredPrompt
from serve_app.runs.journal import stored_prompt
from serve_app.telemetry.capture import Capture, Round
from serve_app.telemetry.request_log import Line

REDACTED = "[redacted]"


class RecordedCall(Struct):
    id: str
    name: str
    arguments: str
    outcome: str
    keyword: str


class RecordedChoice(Struct):
    index: int
    prompt: int
    """Its place in `prompt_ids`."""
    output_ids: list[int]
    reasoning: str | None
    content: str | None
    calls: list[RecordedCall]
    parse_failures: int
    finish_reason: str | None
    """None if it was cancelled or failed."""


class RecordedRound(Struct):
    model: dict[str, Any]
    """What is needed to load its tokenizer and parser, as an entry of `models`."""
    settings: StoredPrompt
    """All that the engine and the parser were told, except for the token ids."""
    prompt_ids: list[list[int]]
    choices: list[RecordedChoice]


class Recording(Struct, kw_only=True):
    id: str
    object: str = "recording"
    api: str
    log: dict[str, Any]
    request: Any
    """None if the body was no JSON object, or if a background run was taken over from another replica."""
    error: str | None
    rounds: list[RecordedRound]


def recording_of(recording_id: str, line: Line, api: str, capture: Capture, catalogue: Catalogue) -> Recording:
    """Its cost grows with the request, so call it in a thread."""
    request = None if capture.body is None else _without_credentials(read_json(capture.body))
    rounds = [_round(each, catalogue.models.get(each.prompt.model)) for each in capture.rounds]
    log = msgspec.to_builtins(replace(line, prompt_ids=[], output_ids=[]))
    return Recording(id=recording_id, api=api, log=log, request=request, error=capture.error, rounds=rounds)


def _listed(holder: Any, field: str) -> list[Any]:
    return found if isinstance(holder, dict) and isinstance(found := holder.get(field), list) else []


def _without_credentials(body: dict[str, Any]) -> dict[str, Any]:
    """Those of MCP servers, which are in `tools` or in an item that adds tools, or for Messages in `mcp_servers`."""
    declared = [tool for holder in (body, *_listed(body, "input")) for tool in _listed(holder, "tools")]
    for tool in filter(lambda tool: isinstance(tool, dict), declared + _listed(body, "mcp_servers")):
        tool |= {field: REDACTED for field in ("authorization", "authorization_token", "headers") if tool.get(field)}
        tool |= {field: _bare(tool[field]) for field in ("server_url", "url") if isinstance(tool.get(field), str)}
    return body


def _bare(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError:
        return REDACTED
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query=parts.query and REDACTED, fragment="").geturl()


def _model_settings(spec: ModelSpec) -> dict[str, Any]:
    arguments = {"revision": spec.source.commit}
    if spec.tokenizer != spec.source:
        arguments |= {"tokenizer": spec.tokenizer.path, "tokenizer_revision": spec.tokenizer.commit}
    settings = {"source": spec.source.path, "family": spec.description or spec.family}
    given = settings | {"chat_template": spec.chat_template, "engine_args": {k: v for k, v in arguments.items() if v}}
    return {key: value for key, value in given.items() if value}


def recorded_call(call: ToolCall, check: CheckedCall | None) -> RecordedCall:
    outcome, keyword = (check.outcome, check.keyword) if check else ("cut_off", "")
    return RecordedCall(call.id, call.name, call.arguments, outcome, keyword)


def _round(captured: Round, spec: ModelSpec | None) -> RecordedRound:
    prompt, choices = captured.prompt, []
    prompts = {id(sequence.packed_prompt): sequence for sequence in prompt.sequences}
    places = {key: place for place, key in enumerate(prompts)}
    for sequence in prompt.sequences:
        events = captured.events.get(sequence.choice, [])
        finish = last if events and isinstance(last := events[-1], Finish) else None
        # A run that was taken over begins in the middle of a part.
        start = next((place for place, event in enumerate(events) if isinstance(event, PartStart)), len(events))
        parsed, checks = gather(events[start:], "stop"), {call.id: call for call in finish.calls} if finish else {}
        calls = [recorded_call(call, checks.get(call.id)) for call in parsed.tool_calls]
        choices.append(
            RecordedChoice(
                index=sequence.choice,
                prompt=places[id(sequence.packed_prompt)],
                output_ids=sequence.generated_ids + captured.token_ids.get(sequence.choice, []),
                reasoning=parsed.reasoning,
                content=parsed.content,
                calls=calls,
                parse_failures=finish.unread_calls if finish else 0,
                finish_reason=finish.reason if finish else None,
            )
        )
    settings = stored_prompt(replace(prompt, sequences=[], sources=None))
    prompt_ids = [sequence.prompt_ids for sequence in prompts.values()]
    return RecordedRound(_model_settings(spec) if spec else {}, settings, prompt_ids, choices)
