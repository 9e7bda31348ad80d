"""The arguments and results of the store's queries."""

import uuid
from dataclasses import dataclass, field
from sys import getsizeof
from typing import Any

from serve_app.store.packing import Packer
from serve_app.store.usage import UsageRow

Item = dict[str, Any]
"""An item of the Responses API. The store reads only its `id`, and the parts that are files."""


class CachedItem(Item):
    """An item that many requests share, with what has been worked out from it. Its fields never change."""

    __slots__ = ("digest", "parts", "text")
    digest: bytes
    """The hash of its JSON. Unset until the item is first stored."""
    text: str
    """What the model reads of it. Set only if that is not simply one of its fields."""
    parts: list[Any]
    """Its content as a neutral message has it. Set only if it holds files."""

    def __sizeof__(self) -> int:
        """Counts the digest, and the text twice because encoding it may leave a copy."""
        return super().__sizeof__() + 80 + 2 * getsizeof(getattr(self, "text", None))


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


@dataclass(frozen=True)
class ItemHistory:
    """The items that precede a response's input, and the response or conversation that they came from."""

    items: list[Item] = field(default_factory=list)
    parent_id: str | None = None
    conversation_id: str | None = None
    conversation_length: int | None = None


@dataclass(frozen=True)
class NewResponse:
    id: str
    owner: str
    background: bool
    history: ItemHistory
    input: list[Item]
    given: list[Item]
    """The input as the client sent it. An item that has kept its own id is the same object in both lists."""


@dataclass(frozen=True)
class Turn:
    """What one response added to its context, and the response or the conversation that it built on."""

    id: str
    parent_id: str | None
    conversation_id: str | None
    conversation_length: int
    input: list[Item]
    """An item whose id is missing or empty has the one that follows from the turn's id and its index."""
    output: list[Item] | None
    """None while the response runs."""


@dataclass(frozen=True)
class ConversationTail:
    """A conversation's items from some position on."""

    owner: str | None
    """None if the conversation was deleted."""
    length: int
    """How many items were ever added."""
    earlier: int
    """How many items before the position have not been deleted."""
    positions: list[int]
    items: list[Item]


@dataclass(frozen=True)
class StoredResponse:
    status: str
    background: bool
    body: bytes
    """The response object as JSON. While the response runs, the `status` in it is still the initial one."""

    @property
    def is_running(self) -> bool:
        return self.status in ("queued", "in_progress")


@dataclass(frozen=True)
class FinalRecord:
    """What is stored when a response ends. If `conversation_id` is set, `conversation_items` are appended there."""

    status: str
    body: bytes
    output: bytes
    keep_s: float
    conversation_id: str | None = None
    conversation_items: list[Item] = field(default_factory=list)
    charge: UsageRow | None = None
    """A background run's usage, which is added in the same transaction."""


@dataclass(frozen=True)
class Lease:
    """The right to write to a running response. Whoever claims the run replaces the token."""

    response_id: str
    token: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(frozen=True)
class Checkpoint:
    """A background run's new events, with the journal steps that produced them. Saving one twice is harmless."""

    position: int
    steps: bytes
    last_sequence: int
    frames: bytes


@dataclass(frozen=True)
class Progress:
    """What a lease's holder saves when it renews the lease."""

    lease: Lease
    checkpoints: list[Checkpoint] = field(default_factory=list)
    has_begun: bool = False
    """Whether the response is no longer `queued`."""


@dataclass(frozen=True)
class Claim:
    """A run whose lease this replica has just taken, with the journal from which it can be restored."""

    lease: Lease
    owner: str
    model: str | None
    takeovers: int
    stored: StoredResponse
    steps: list[bytes]
    last_sequence: int
    packer: Packer | None
    """None if the run began in format 1."""


@dataclass(frozen=True)
class EventBatches:
    batches: list[tuple[int, bytes]]
    """For each batch, the sequence number of its last event and the encoded events."""
    has_ended: bool


@dataclass(frozen=True)
class ConversationRecord:
    id: str
    created_at: int
    metadata: dict[str, str]


@dataclass(frozen=True)
class PageQuery:
    after: str | None
    limit: int
    ascending: bool
