"""Limits on concurrent requests: this replica's own, and each key's, which holds across all Ingress replicas."""

import asyncio
import random
import time
import uuid
from collections import Counter
from contextlib import suppress

import msgspec

from deployments.contracts.errors import Unavailable
from deployments.runtime.kv_store import KeyValueStore, folder
from deployments.runtime.lanes import is_over_share
from serve_app.errors import RateLimited

RENEW_S = 3
_EXPIRY_S = 15
"""A replica that has published no counts for this long is presumed dead, and its requests no longer count."""
_TIMEOUT_S = 0.5


class Quotas:
    """Counts the running requests of each API key, and refuses those beyond a limit.

    Replicas share their counts through the cluster's key-value store, and only a request whose key has a limit waits
    for it. While that store is unavailable, each replica applies the limits to its own requests alone.
    """

    def __init__(self, kv_store: KeyValueStore, application: str) -> None:
        self.limits: dict[str, int] = {}
        self.max_requests = 1
        self._total = 0
        self._kv_store = kv_store
        self._prefix = folder("quotas", application)
        self._key = self._prefix + uuid.uuid4().hex[:12]
        self._held: Counter[str] = Counter()
        self._changed = asyncio.Event()
        self._publishing = asyncio.Lock()

    def limit(self, name: str) -> int | None:
        return self.limits.get(name, self.limits.get("*"))

    async def take(self, name: str, is_shared: bool = False) -> None:
        """Count a request of the key `name` until `release` is called, or raise if that would exceed a limit."""
        if self._total >= self.max_requests:
            raise Unavailable(f"The server is overloaded: it has {self.max_requests} requests (`max_requests`).")
        if is_shared and is_over_share(self._held[name], self._total, self.max_requests):
            raise RateLimited("This key has its share of the requests that the server can run at once.")
        limit = self.limit(name)
        # Retry briefly, since another replica's count may include a request that has just ended or that raced this one.
        for attempt in range(3):
            if attempt:
                await asyncio.sleep(random.uniform(0.01, 0.06))
            if limit is not None and self._held[name] >= limit:
                continue
            self.hold(name)
            own = self._held[name]
            try:
                if limit is None or own + await self._count_on_other_replicas(name) <= limit:
                    return
            except BaseException:
                self.release(name)
                raise
            self.release(name)
        raise RateLimited(f"This key may have {limit} requests at once. Each of a request's choices counts.")

    def hold(self, name: str) -> None:
        """Count a request without checking the limits."""
        self._total += 1
        self._held[name] += 1

    def release(self, name: str) -> None:
        self._total -= 1
        self._held[name] -= 1
        if self.limits:
            self._changed.set()

    def add_choices(self, name: str, count: int) -> None:
        """A request's further choices count against its key as requests do. A negative count releases them."""
        self._held[name] += count
        if self.limits:
            self._changed.set()

    async def keep(self) -> None:
        """Publish this replica's counts until cancelled: after a release, and often enough that they do not expire."""
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), RENEW_S)
            if self._changed.is_set() or (self.limits and +self._held):
                self._changed.clear()
                with suppress(Unavailable):
                    await self._publish()

    async def _publish(self) -> None:
        async with self._publishing:
            if held := +self._held:
                await self._kv_store.put(self._key, msgspec.json.encode([time.time(), held]))
            else:
                await self._kv_store.delete(self._key)

    async def _count_on_other_replicas(self, name: str) -> int:
        """How many requests of this key the other replicas hold.

        Each replica writes its own count before it reads. So if two race for the last slot, at least one sees the
        other.
        """
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(_TIMEOUT_S):
                await self._publish()
                found = await self._kv_store.read(self._prefix)
            others = [msgspec.json.decode(value) for key, value in found.items() if key != self._key]
            return sum(held.get(name, 0) for at, held in others if at > time.time() - _EXPIRY_S)
        return 0
