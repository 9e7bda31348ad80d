"""Recording each request: one JSON log line, its share of the metrics, and a span."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from time import monotonic, time
from typing import Any

import msgspec

from deployments.contracts.errors import BatonError
from deployments.contracts.events import Batch, Finish
from deployments.contracts.prompt import Prompt
from deployments.contracts.steps import Accepted
from deployments.telemetry import metrics, tracing

logger = logging.getLogger("ray.serve")

CLIENT_LEFT = 499
UPGRADED = 101
BACKGROUND = "RUN"
"""The `method` in the log line of a background run, which has no HTTP request."""

_UNCOUNTED_TOKENS = 64
"""How far the counter of output tokens may lag behind a running reply."""

# `labels` takes a lock and converts its arguments on every call. No label comes from a client, so these stay small.
_token_counter = cache(metrics.TOKENS.labels)
_request_counter = cache(metrics.REQUESTS.labels)


class Line(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The fields of a request's log line."""

    id: str
    at: float = 0
    """The request's arrival, in seconds since the epoch."""
    method: str
    path: str
    key: str = ""
    status: int = 0
    error: str = ""
    """The error's class. Its message is not logged, because it can quote the request."""
    model: str = ""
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


class Entry:
    """Collects a running request's log line and metrics.

    A request may generate several replies, as a tool loop does, but only one at a time.
    """

    def __init__(self, line: Line, with_ids: bool, trace: tracing.Carrier) -> None:
        self.line = line
        line.at = round(time(), 3)
        self.trace = trace
        self._with_ids = with_ids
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
        if self._with_ids:
            line.output_ids[self._first_choice + batch.choice] += batch.token_ids

    def _count_tokens(self) -> None:
        _token_counter(self.line.model, "output").inc(self.line.output_tokens - self._counted_tokens)
        self._counted_tokens = self.line.output_tokens

    def end(self, api: str) -> None:
        line, seconds = self.line, monotonic() - self._started
        line.status, line.ms = line.status or 500, round(seconds * 1000)
        line.trace_id = self.trace.get("traceparent", "")[3:35]
        if line.method != BACKGROUND:
            _request_counter(api, line.model, line.status).inc()
        if line.error:
            metrics.ERRORS.labels(api, line.model, line.error).inc()
        if line.prompt_tokens:
            self._count_tokens()
            line.stage_ms = self.stage_ms()
            metrics.DURATION.labels(api, line.model).observe(seconds)
            for stage, spent in self._seconds.items():
                metrics.STAGE.labels(line.model, stage).observe(spent)
        logger.info("request %s", msgspec.json.encode(line).decode())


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
        entry.line.error = type(error).__name__


def note_key(name: str) -> None:
    if entry := current.get():
        entry.line.key = name


@contextmanager
def logging_as(line: Line, api: str, parent: tracing.Carrier, with_ids: bool = False) -> Iterator[None]:
    attributes: dict[str, Any] = {}
    with tracing.span("Ingress", parent, attributes) as own:
        token = current.set(entry := Entry(line, with_ids, own))
        try:
            yield
        except asyncio.CancelledError:
            line.status = UPGRADED if line.status == UPGRADED else CLIENT_LEFT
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
