"""Encoding a run's plan and steps for the store, and decoding them.

The contracts between the stages may change in any release, and the stored format may not. `CONVERSIONS` pairs each
class that is in use with its stored form. A test fails when one of them gains a field that this table does not decide.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Struct

from deployments.contracts import events, media, request
from deployments.contracts.events import Batch, PartDelta
from deployments.contracts.model import ModelSpec
from deployments.contracts.prompt import Prompt, Sequence
from deployments.contracts.steps import Accepted
from deployments.contracts.token_ids import pack_ids
from serve_app.runs import format_1
from serve_app.runs.format_1 import StoredBatch, StoredPartDelta
from serve_app.runs.plan import Plan, RunStep
from serve_app.tools.records import LoopPlan


@dataclass(frozen=True)
class Conversion:
    """Fields that have the same name in both classes are copied. Every other field must be named here."""

    live: type[Struct]
    stored: type[Struct]
    dropped: tuple[str, ...] = ()
    """Fields that a take-over does not need. They get their defaults in both directions."""
    to_stored: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    """Fields of the stored class that are computed from the live object."""
    to_live: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    """Fields of the live class that are computed from the stored object."""
    optional: tuple[str, ...] = ()
    """Fields that are copied only if they are not empty, so that a run which does not use them is stored as before."""

    @cached_property
    def copied(self) -> list[str]:
        special = {*self.dropped, *self.to_stored, *self.to_live, *self.optional}
        return [name for name in self.stored.__struct_fields__ if name not in special]


CONVERSIONS = (
    Conversion(Plan, format_1.StoredPlan, optional=("owner",)),
    Conversion(LoopPlan, format_1.StoredLoopPlan),
    # What is dropped describes one call to the stages. Without its routing hashes, a prompt goes to any replica.
    Conversion(
        Prompt,
        format_1.StoredPrompt,
        dropped=("is_admitted", "trace", "affinity", "pixels", "adapter"),
        optional=("images", "sources"),
    ),
    Conversion(media.Media, format_1.StoredMedia),
    Conversion(media.PromptImage, format_1.StoredImage),
    Conversion(media.Sources, format_1.StoredSources),
    Conversion(
        Sequence,
        format_1.StoredSequence,
        dropped=("second_text",),
        to_stored={"prompt_ids": lambda live: live.prompt_ids},
        to_live={"packed_prompt": lambda stored: pack_ids(stored.prompt_ids)},
    ),
    Conversion(request.Request, format_1.StoredRequest, dropped=("queries", "input_limit", "query_limit")),
    Conversion(request.Conversation, format_1.StoredChatInput),
    Conversion(request.Message, format_1.StoredMessage, optional=("parts",)),
    Conversion(request.ToolCall, format_1.StoredToolCall),
    Conversion(request.Tool, format_1.StoredTool),
    Conversion(request.Format, format_1.StoredFormat),
    Conversion(request.Constraints, format_1.StoredConstraints),
    Conversion(request.Sampling, format_1.StoredSampling),
    Conversion(request.Decoding, format_1.StoredDecoding, dropped=("prompt_logprobs", "bad_words", "bad_token_ids")),
    Conversion(request.Output, format_1.StoredOutput),
    Conversion(request.Truncation, format_1.StoredTruncation),
    Conversion(Accepted, format_1.StoredAccepted, dropped=("replica", "is_held", "conversation", "shared_tokens")),
    Conversion(Batch, format_1.StoredFirstBatch),
    Conversion(events.Echo, format_1.StoredEcho),
    Conversion(events.PartStart, format_1.StoredPartStart),
    Conversion(PartDelta, StoredPartDelta),
    Conversion(events.PartEnd, format_1.StoredPartEnd),
    Conversion(events.Finish, format_1.StoredFinish, dropped=("calls", "unread_calls")),
    Conversion(events.Usage, format_1.StoredUsage),
    Conversion(events.TokenLogprob, format_1.StoredTokenLogprob),
    Conversion(events.Candidate, format_1.StoredCandidate),
)

_Rules = dict[type, tuple[type[Struct], list[str], tuple[str, ...], Mapping[str, Callable[[Any], Any]]]]
_TO_STORED: _Rules = {each.live: (each.stored, each.copied, each.optional, each.to_stored) for each in CONVERSIONS}
_TO_LIVE: _Rules = {each.stored: (each.live, each.copied, each.optional, each.to_live) for each in CONVERSIONS}

_encode = msgspec.json.Encoder().encode


def _convert(value: Any, rules: _Rules) -> Any:
    if type(value) is list:
        return [_convert(item, rules) for item in value] if value and type(value[0]) is not int else value
    if (rule := rules.get(type(value))) is None:
        return value
    target, copied, optional, computed = rule
    fields = {name: _convert(getattr(value, name), rules) for name in copied}
    for name in optional:
        if given := getattr(value, name):
            fields[name] = _convert(given, rules)
    return target(**fields, **{name: compute(value) for name, compute in computed.items()})


def _stored_step(step: RunStep) -> Any:
    if type(step) is not Batch or step.prompt_usage:
        return _convert(step, _TO_STORED)
    # Nearly every step is one token of plain text, which skips the general conversion.
    if step.logprobs is None and len(step.events) == 1 and type(delta := step.events[0]) is PartDelta:
        return StoredBatch(step.choice, step.token_ids, [StoredPartDelta(delta.text)], None, step.work_us)
    stored_events, logprobs = _convert(step.events, _TO_STORED), _convert(step.logprobs, _TO_STORED)
    return StoredBatch(step.choice, step.token_ids, stored_events, logprobs, step.work_us)


def encode_plan(plan: Plan) -> bytes:
    return _encode(_convert(plan, _TO_STORED))


def decode_plan(data: bytes) -> Plan:
    plan: Plan = _convert(msgspec.json.decode(data, type=format_1.StoredPlan), _TO_LIVE)
    return plan


def stored_prompt(prompt: Prompt) -> format_1.StoredPrompt:
    stored: format_1.StoredPrompt = _convert(prompt, _TO_STORED)
    return stored


def live_prompt(stored: format_1.StoredPrompt) -> Prompt:
    prompt: Prompt = _convert(stored, _TO_LIVE)
    return prompt


def encode_steps(steps: list[RunStep]) -> bytes:
    return _encode(list(map(_stored_step, steps)))


def decode_steps(data: bytes) -> list[RunStep]:
    steps: list[RunStep] = _convert(msgspec.json.decode(data, type=list[format_1.StoredStep]), _TO_LIVE)
    return steps


def model_key(spec: ModelSpec, has_media: bool = False) -> str:
    """Identifies the model of a stored run. Two models have the same key if a run's token ids mean the same in both.

    A release that knows no media would go on without them. It does not have the key with `has_media`.
    """
    source, tokenizer = ({"path": each.path, "commit": each.commit} for each in (spec.source, spec.tokenizer))
    return hashlib.sha256(_encode([spec.name, source, tokenizer, spec.family])).hexdigest()[:32] + "+media" * has_media
