"""What Postprocess sends to Ingress: the neutral stream that every API is written from.

A part starts, grows and ends; then the reply finishes. Events depend only on the request and its
tokens, so feeding the same tokens to a fresh `Choice` gives the same events.
"""

from typing import Literal

from msgspec import Struct, field

from deployments.contracts.steps import Accepted

PartKind = Literal["reasoning", "text", "tool_call"]
Ending = Literal["stop", "length", "tool_calls"]


class Candidate(Struct, array_like=True):
    token_id: int
    data: bytes
    """May hold only part of a character."""
    logprob: float | None
    """None for a prompt's first token, which nothing predicts."""


class TokenLogprob(Struct, array_like=True):
    token: Candidate
    top: list[Candidate]
    offset: int
    """Where the token's text begins, in characters of the decoded prompt or reply."""


class Usage(Struct, array_like=True):
    prompt_tokens: int = 0
    """Cached tokens included."""
    cached_tokens: int = 0
    output_tokens: int = 0
    """Reasoning tokens included."""
    reasoning_tokens: int = 0


class Echo(Struct, array_like=True, tag=0):
    """The prompt, decoded."""

    text: str
    logprobs: list[TokenLogprob] | None


class PartStart(Struct, array_like=True, tag=1):
    kind: PartKind
    call_id: str = ""
    name: str = ""


class PartDelta(Struct, array_like=True, tag=2):
    """More of the open part: for a call, of its arguments as JSON."""

    text: str


class PartEnd(Struct, array_like=True, tag=3):
    pass


class CheckedCall(Struct):
    """How a call fits its tool. It holds none of the model's text."""

    id: str
    name: str
    """Empty if no such tool was offered."""
    outcome: str
    keyword: str = ""
    """The path in the schema of what a `schema_miss` violates."""

    @property
    def is_wrong(self) -> bool:
        return self.outcome not in ("valid", "unchecked", "cut_off")


class Finish(Struct, array_like=True, tag=4):
    reason: Ending
    stop: str | int | None
    """The request's own stop string or stop token id, if one ended the reply."""
    usage: Usage
    calls: list[CheckedCall] = field(default_factory=list)
    unread_calls: int = 0
    """How often something began as a call but went out as text. This and `calls` are only for the request log."""


Event = Echo | PartStart | PartDelta | PartEnd | Finish


class Batch(Struct, array_like=True, omit_defaults=True, tag=1):
    """Events of one choice, with the tokens behind them."""

    choice: int
    token_ids: list[int]
    events: list[Event]
    logprobs: list[TokenLogprob] | None = None
    work_us: int = 0
    """In the batch that has `Finish`: the microseconds that Postprocess spent on the choice.

    In a batch without tokens or events, which follows a hold: its length. Such reports may overlap.
    An older Ingress could not read a new kind of item.
    """
    prompt_usage: Usage | None = None
    """In a choice's first batch: the counts of its prompt, which a reply that is cancelled needs as well."""

    @property
    def finish(self) -> Finish | None:
        return last if self.events and isinstance(last := self.events[-1], Finish) else None

    def is_cut_at(self, index: int) -> bool:
        """Whether the `PartEnd` at this index is there only because the reply reached its token limit."""
        return index == len(self.events) - 2 and (finish := self.finish) is not None and finish.reason == "length"


class PooledBatch(Batch, tag=2):
    """The only batch of an input that was embedded or ranked."""

    vector: bytes = b""


PostprocessItem = Accepted | Batch | PooledBatch
