"""A background run's event log: its stored form, and following it from any replica."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field

from serve_app.events import EncodedEvent
from serve_app.store import responses
from serve_app.store.database import Database
from serve_app.store.errors import StoreError
from serve_app.store.records import EventBatches

POLL_S = 0.1
_IDS_PER_QUERY = 200
_NAME, _PAYLOAD, _END = b"event: ", b"\ndata: ", b"\n\n"
"""Store format 1 borrowed its delimiters from server-sent events. They stay, however events are sent to a client."""


def encode_events(events: list[EncodedEvent]) -> bytes:
    return b"".join([part for name, payload in events for part in (_NAME, name, _PAYLOAD, payload, _END)])


def decode_events(data: bytes) -> list[EncodedEvent]:
    """Encoded JSON has no raw newline, so a delimiter cannot occur in a payload."""
    return [record.removeprefix(_NAME).partition(_PAYLOAD)[::2] for record in data.split(_END)[:-1]]


@dataclass(frozen=True)
class NewEvents:
    events: list[EncodedEvent]
    last_sequence: int
    has_ended: bool = False
    was_deleted: bool = False


@dataclass(eq=False)
class _Follower:
    response_id: str
    after: int
    result: asyncio.Future[NewEvents] = field(default_factory=asyncio.Future)

    def offer(self, stored: EventBatches | None) -> None:
        if stored is None:
            self.result.set_result(NewEvents([], self.after, has_ended=True, was_deleted=True))
        elif batches := [(last, data) for last, data in stored.batches if last > self.after]:
            last, events = batches[-1][0], decode_events(b"".join(data for _, data in batches))
            # The first batch may begin with events that this follower has seen.
            self.result.set_result(NewEvents(events[self.after - last :], last, stored.has_ended))
        elif stored.has_ended:
            self.result.set_result(NewEvents([], self.after, has_ended=True))


class EventLogPoller:
    """Polls the store for all of this replica's followers at once, and only while there are any."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._followers: set[_Follower] = set()
        self._woken = asyncio.Event()
        self._is_idle = True

    def wake(self) -> None:
        """Polls now. For when this replica has stored events, so that its own followers need not wait."""
        self._woken.set()

    async def next(self, response_id: str, after: int, timeout_s: float) -> NewEvents:
        """Returns the stored events whose sequence numbers are above `after`, or none if the timeout passes first."""
        follower = _Follower(response_id, after)
        self._followers.add(follower)
        if self._is_idle:
            self.wake()
        try:
            await asyncio.wait([follower.result], timeout=timeout_s)
        finally:
            self._followers.remove(follower)
        return follower.result.result() if follower.result.done() else NewEvents([], after)

    async def poll(self) -> None:
        while True:
            self._is_idle = not self._followers
            with suppress(TimeoutError):
                async with asyncio.timeout(None if self._is_idle else POLL_S):
                    await self._woken.wait()
            self._woken.clear()
            self._is_idle = False
            followers = [follower for follower in self._followers if not follower.result.done()]
            with suppress(StoreError):
                for start in range(0, len(followers), _IDS_PER_QUERY):
                    await self._serve(followers[start : start + _IDS_PER_QUERY])

    async def _serve(self, followers: list[_Follower]) -> None:
        after = {each.response_id: each.after for each in sorted(followers, key=lambda each: -each.after)}
        found = await self._database.read(responses.events, after)
        for follower in followers:
            follower.offer(found.get(follower.response_id))
