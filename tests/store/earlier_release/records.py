"""What goes into the store and comes out of it."""

import uuid
from dataclasses import dataclass, field
from typing import Any

Item = dict[str, Any]
"""An item of the Responses API. The store reads only its `id`."""


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


@dataclass(frozen=True)
class History:
    """The items before a response's input, and where they are kept."""

    items: list[Item] = field(default_factory=list)
    parent_id: str | None = None
    conversation_id: str | None = None
    conversation_length: int | None = None


@dataclass(frozen=True)
class NewResponse:
    id: str
    owner: str
    background: bool
    history: History
    input: list[Item]


@dataclass(frozen=True)
class Stored:
    status: str
    background: bool
    body: bytes
    """The response object. While it runs, its own `status` is the one that it began with."""

    @property
    def is_running(self) -> bool:
        return self.status in ("queued", "in_progress")


@dataclass(frozen=True)
class Ending:
    status: str
    body: bytes
    output: list[Item]
    keep_s: float
    conversation_id: str | None = None
    conversation_items: list[Item] = field(default_factory=list)


@dataclass(frozen=True)
class Lease:
    response_id: str
    token: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(frozen=True)
class Checkpoint:
    """A background run's new events with the steps behind them, token ids included. Saving one twice is harmless."""

    position: int
    steps: bytes
    last_sequence: int
    frames: bytes


@dataclass(frozen=True)
class Progress:
    lease: Lease
    checkpoints: list[Checkpoint] = field(default_factory=list)
    has_begun: bool = False
    """Whether the response is no longer `queued`."""


@dataclass(frozen=True)
class Claim:
    """A run that has changed hands."""

    lease: Lease
    model: str | None
    takeovers: int
    stored: Stored
    steps: list[bytes]
    last_sequence: int


@dataclass(frozen=True)
class Events:
    batches: list[tuple[int, bytes]]
    """Each has the number of its last event, and its frames."""
    has_ended: bool


@dataclass(frozen=True)
class Conversation:
    id: str
    created_at: int
    metadata: dict[str, str]


@dataclass(frozen=True)
class Page:
    after: str | None
    limit: int
    ascending: bool
