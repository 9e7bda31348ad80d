"""Recording each request: one JSON log line, its share of the metrics, and a span."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from functools import cache
from time import monotonic, time
from typing import Any, Protocol

import msgspec

from deployments.contracts.errors import BatonError, InvalidRequest, cause_of
from deployments.contracts.events import Batch, CheckedCall, Finish, PooledBatch, Usage
from deployments.contracts.prompt import Prompt
from deployments.contracts.steps import Accepted
from deployments.telemetry import metrics, tracing
from serve_app.access.rates import Allowance
from serve_app.telemetry import by_key
from serve_app.telemetry.capture import Capture

UNKNOWN_FAULT = "The server failed on this request."
CLIENT_LEFT = 499
UPGRADED = 101
BACKGROUND = "RUN"
"""The `method` in the log line of a background run, which has no HTTP request."""

MAX_LISTED = 256
"""How many ids, finish reasons and calls a line lists. Wrong calls have as many places again."""

_UNCOUNTED_TOKENS = 64
"""How far the counter of output tokens may lag behind a running reply."""

# `labels` takes a lock and converts its arguments on every call. No label comes from a client, so these stay small.
_token_counter = cache(metrics.TOKENS.labels)
_request_counter = cache(metrics.REQUESTS.labels)


class Line(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The fields of a request's log line."""

    id: str
    reply_id: str = ""
    other_ids: list[str] = msgspec.field(default_factory=list)
    """What else the client was given or could quote, such as the ids of items."""
    batch: str = ""
    """The id of the batch of which the request is a line."""
    at: float = 0
    """The request's arrival, in seconds since the epoch."""
    method: str
    path: str
    key: str = ""
    status: int = 0
    error: str = ""
    """The error's class. Its message is not logged, because it can quote the request."""
    cause: str = ""
    """What lay behind a failure of the server, from the stage in which it began."""
    model: str = ""
    sampling: dict[str, float] = msgspec.field(default_factory=dict)
    """As the engine got it, with the model's defaults."""
    seed: int | None = None
    priority: int = 0
    finish_reasons: list[str] = msgspec.field(default_factory=list)
    calls: list[CheckedCall] = msgspec.field(default_factory=list)
    parse_failures: int = 0
    replica: str = ""
    """The Generate replica that accepted the request."""
    conversation: str = ""
    """That replica's name for the conversation of the request's first prompt."""
    prompt_tokens: int = 0
    shared_tokens: int = 0
    """How much of the first prompt repeats that conversation's last one."""
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    first_token_ms: int | None = None
    ms: int | None = None
    stage_ms: dict[str, float] = msgspec.field(default_factory=dict)
    trace_id: str = ""
    prompt_ids: list[list[int]] = msgspec.field(default_factory=list)
    output_ids: list[list[int]] = msgspec.field(default_factory=list)

    @property
    def problem(self) -> str:
        """What went wrong, in a word, or nothing."""
        wrong = next((call.outcome for call in self.calls if call.is_wrong), "")
        return self.error or wrong or ("parse_failure" if self.parse_failures else "")


class Destination(Protocol):
    """Where the requests of one Ingress go when they end."""

    with_ids: bool
    """Whether a line has the token ids of the prompt and the reply."""

    def capture(self, key: str) -> Capture | None:
        """For a generating request of this key, if it may be recorded."""

    def write(self, line: Line, api: str, capture: Capture | None) -> None: ...


class Entry:
    """Collects a running request's log line and metrics.

    A request may generate several replies, as a tool loop does, but only one at a time.
    """

    def __init__(self, line: Line, destination: Destination, trace: tracing.Carrier) -> None:
        self.line = line
        line.at = round(time(), 6)  # Recordings are ordered and paged by it, and requests can share a millisecond.
        self.trace = trace
        self.destination = destination
        self.capture: Capture | None = None
        self.allowance: Allowance | None = None
        self.failure: BatonError | None = None
        self.uncharged: list[Usage] = []
        """What a batch's line has used."""
        self.is_charged = False
        """Whether the usage has this request among its count."""
        self._with_ids = destination.with_ids
        self._started = self._stage_began = self._hold_ended = monotonic()
        self._stage = "ingress"
        self._seconds: dict[str, float] = {}
        self._first_choice = 0
        self._prompt_choices: set[int] = set()
        self._token_at: dict[int, float] = {}
        self._counted_tokens = 0

    def enter(self, stage: str) -> None:
        now = monotonic()
        self._seconds[self._stage] = self._seconds.get(self._stage, 0) + now - self._stage_began
        self._stage, self._stage_began = stage, now

    def stage_ms(self) -> dict[str, float]:
        self.enter(self._stage)
        return {stage: round(seconds * 1000, 2) for stage, seconds in self._seconds.items()}

    def add_prompt(self, prompt: Prompt, accepted: Accepted) -> None:
        """Records a prompt that a Generate replica has accepted."""
        self.enter("held" if accepted.is_held else "prefill")
        self.line.replica = accepted.replica
        if not self.line.prompt_tokens:
            self.line.conversation, self.line.shared_tokens = accepted.conversation, accepted.shared_tokens
        self.line.sampling = msgspec.structs.asdict(prompt.sampling) | {"max_tokens": prompt.sequences[0].max_tokens}
        self.line.seed, self.line.priority = prompt.sequences[0].seed, prompt.decoding.priority
        if self._with_ids:
            self._first_choice = len(self.line.prompt_ids)
            self.line.prompt_ids += [sequence.prompt_ids for sequence in prompt.sequences]
            self.line.output_ids += [[] for _ in prompt.sequences]
        distinct = {id(sequence.packed_prompt): sequence for sequence in reversed(prompt.sequences)}.values()
        self._prompt_choices, self._token_at = {sequence.choice for sequence in distinct}, {}
        count = sum(sequence.prompt_length for sequence in distinct)
        self.line.prompt_tokens += count
        _token_counter(prompt.model, "prompt").inc(count)
        self._observe_gap = metrics.BETWEEN_TOKENS.labels(prompt.model).observe

    def add_hold(self, seconds: float) -> None:
        """Records a hold. Its length arrives only with the next token, so it is taken out of the current stage."""
        now = monotonic()
        # The holds of a request's choices overlap. Only time in which none of them got a token counts, and only once.
        seconds = min(seconds, now - max(self._stage_began, self._hold_ended, *self._token_at.values()))
        self._seconds["held"] = self._seconds.get("held", 0) + seconds
        self._stage_began += seconds
        self._hold_ended = now

    def add_batch(self, batch: Batch, finish: Finish | None) -> None:
        line, now, count, choice = self.line, monotonic(), len(batch.token_ids), batch.choice
        if choice in (token_at := self._token_at):
            self._observe_gap((now - token_at[choice]) / (count or 1))
        elif self._stage in ("prefill", "held"):
            self._stage = "prefill"  # `add_hold` has taken the hold out, and the rest of the wait was the prefill.
            self.enter("decode")
            if line.first_token_ms is None:
                line.first_token_ms = round((now - self._started) * 1000)
                metrics.FIRST_TOKEN.labels(line.model).observe(now - self._started)
                metrics.FIRST_TOKEN_UNHELD.labels(line.model).observe(
                    now - self._started - self._seconds.get("held", 0)
                )
        token_at[choice] = now
        line.output_tokens = total = line.output_tokens + count
        if total - self._counted_tokens >= _UNCOUNTED_TOKENS:
            self._count_tokens()
        if finish is not None:
            cached = finish.usage.cached_tokens if batch.choice in self._prompt_choices else 0
            line.cached_tokens += cached
            line.reasoning_tokens += finish.usage.reasoning_tokens
            _token_counter(line.model, "cached").inc(cached)
            _token_counter(line.model, "reasoning").inc(finish.usage.reasoning_tokens)
            self._seconds["postprocess"] = self._seconds.get("postprocess", 0) + batch.work_us / 1e6
            if type(batch) is PooledBatch:
                line.sampling = {}
            else:
                self._add_ending(finish)
        if self._with_ids:
            line.output_ids[self._first_choice + batch.choice] += batch.token_ids

    def _add_ending(self, finish: Finish) -> None:
        line = self.line
        line.parse_failures += finish.unread_calls
        if len(line.finish_reasons) < MAX_LISTED:
            line.finish_reasons.append(finish.reason)
        for call in finish.calls:
            if len(line.calls) < MAX_LISTED * (1 + call.is_wrong):
                line.calls.append(call)

    def _count_tokens(self) -> None:
        if self.allowance:
            self.allowance.count(self.line.prompt_tokens + self.line.output_tokens)
        _token_counter(self.line.model, "output").inc(self.line.output_tokens - self._counted_tokens)
        self._counted_tokens = self.line.output_tokens

    def end(self, api: str) -> None:
        line, seconds = self.line, monotonic() - self._started
        line.status, line.ms = line.status or 500, round(seconds * 1000)
        line.trace_id = self.trace.get("traceparent", "")[3:35]
        if line.method != BACKGROUND:
            _request_counter(api, line.model, line.status).inc()
            by_key.count_request(line.key, line.status)
        if line.error:
            metrics.ERRORS.labels(api, line.model, line.error).inc()
        if line.prompt_tokens:
            self._count_tokens()
            line.stage_ms = self.stage_ms()
            metrics.DURATION.labels(api, line.model).observe(seconds)
            for stage, spent in self._seconds.items():
                metrics.STAGE.labels(line.model, stage).observe(spent)
        self.destination.write(line, api, self.capture)


current: ContextVar[Entry | None] = ContextVar("request_log", default=None)


def request_id() -> str | None:
    return entry.line.id if (entry := current.get()) else None


def key() -> str:
    """The name of the current request's API key. It is empty on a server without keys."""
    return entry.line.key if (entry := current.get()) else ""


def trace() -> tracing.Carrier:
    return entry.trace if (entry := current.get()) else {}


def enter(stage: str, model: str | None = None) -> None:
    if entry := current.get():
        entry.enter(stage)
        entry.line.model = model or entry.line.model


def note_error(error: BatonError | None) -> None:
    if error is not None and (entry := current.get()):
        entry.line.error, entry.failure = type(error).__name__, copy(error)  # The copy has no traceback.
        entry.line.cause = "" if isinstance(error, InvalidRequest) else cause_of(error)[:500]
        if entry.capture:
            entry.capture.error = error.message


def note_id(given: str, *, is_reply: bool = False) -> str:
    """Notes an id that the client will see, and returns it."""
    if entry := current.get():
        if is_reply:
            entry.line.reply_id = given
        elif len(entry.line.other_ids) < MAX_LISTED:
            entry.line.other_ids.append(given)
    return given


async def reserve(tokens: int) -> None:
    """Counts tokens against the key's limit per minute before the work is done, or raises `RateLimited`."""
    if (entry := current.get()) and entry.allowance:
        await entry.allowance.reserve(tokens)


def note_key(name: str) -> None:
    if entry := current.get():
        entry.line.key = name


@contextmanager
def logging_as(line: Line, api: str, parent: tracing.Carrier, destination: Destination) -> Iterator[Entry]:
    attributes: dict[str, Any] = {}
    with tracing.span("Ingress", parent, attributes) as own:
        token = current.set(entry := Entry(line, destination, own))
        try:
            yield entry
        except asyncio.CancelledError:
            line.status = UPGRADED if line.status == UPGRADED else CLIENT_LEFT
            raise
        except Exception as fault:
            if not line.error:
                note_error(BatonError(UNKNOWN_FAULT))
                line.cause = cause_of(fault)[:500]
            raise
        finally:
            current.reset(token)
            entry.end(api)
            attributes |= {
                "url.path": line.path,
                "http.response.status_code": line.status,
                "gen_ai.request.model": line.model,
                "gen_ai.usage.input_tokens": line.prompt_tokens,
                "gen_ai.usage.output_tokens": line.output_tokens,
                **({"error.type": line.error} if line.error and not 400 <= line.status < 500 else {}),
            }
