"""Following background responses through the store, so that any replica can. One query serves all followers."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field

from serve_app.store import responses
from serve_app.store.database import Database, StoreDown
from serve_app.store.records import EventBatches

POLL_S = 0.1
_IDS_PER_QUERY = 200


@dataclass(frozen=True)
class NewEvents:
    frames: bytes
    last_sequence: int
    has_ended: bool = False
    was_deleted: bool = False


@dataclass(eq=False)
class _Follower:
    response_id: str
    after: int
    new_events: asyncio.Future[NewEvents] = field(default_factory=asyncio.Future)

    def offer(self, events: EventBatches | None) -> None:
        if events is None:
            self.new_events.set_result(NewEvents(b"", self.after, has_ended=True, was_deleted=True))
            return
        batches = [(last, frames) for last, frames in events.batches if last > self.after]
        if batches:
            # The first may begin before the cursor. JSON holds no raw newline, so the split is safe.
            last, frames = batches[0]
            batches[0] = last, b"\n\n".join(frames.split(b"\n\n")[-(last - self.after) - 1 :])
        if batches or events.has_ended:
            last = batches[-1][0] if batches else self.after
            self.new_events.set_result(NewEvents(b"".join(frames for _, frames in batches), last, events.has_ended))


class EventLogPoller:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._followers: set[_Follower] = set()
        self._woken = asyncio.Event()
        self._is_idle = True

    def wake(self) -> None:
        """This replica has stored events, so its own followers need not wait for the next poll."""
        self._woken.set()

    async def next(self, response_id: str, after: int, timeout_s: float) -> NewEvents:
        """The stored events above `after`. There may be none, if the time is up."""
        follower = _Follower(response_id, after)
        self._followers.add(follower)
        if self._is_idle:
            self.wake()
        try:
            await asyncio.wait([follower.new_events], timeout=timeout_s)
        finally:
            self._followers.remove(follower)
        return follower.new_events.result() if follower.new_events.done() else NewEvents(b"", after)

    async def poll(self) -> None:
        while True:
            self._is_idle = not self._followers
            with suppress(TimeoutError):
                async with asyncio.timeout(None if self._is_idle else POLL_S):
                    await self._woken.wait()
            self._woken.clear()
            self._is_idle = False
            followers = [follower for follower in self._followers if not follower.new_events.done()]
            with suppress(StoreDown):
                for start in range(0, len(followers), _IDS_PER_QUERY):
                    await self._serve(followers[start : start + _IDS_PER_QUERY])

    async def _serve(self, followers: list[_Follower]) -> None:
        after = {each.response_id: each.after for each in sorted(followers, key=lambda each: -each.after)}
        found = await self._database.read(responses.events, after)
        for follower in followers:
            follower.offer(found.get(follower.response_id))
