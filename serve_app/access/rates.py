"""Each key's limits on requests and tokens per minute, which hold across all Ingress replicas."""

import asyncio
import contextvars
import math
import uuid
from collections import Counter, defaultdict
from contextlib import suppress
from time import time
from typing import Literal, NamedTuple

import msgspec

from deployments.contracts.errors import Unavailable
from deployments.runtime.kv_store import KeyValueStore, folder
from serve_app.access.policies import Policies
from serve_app.errors import RateLimited

Kind = Literal["requests", "tokens"]
Use = dict[Kind, dict[str, dict[int, int]]]
"""By the kind, the key's name and the second."""

WINDOW_S = 60
PUBLISH_S = 0.5
_TIMEOUT_S = 0.5


class Balance(NamedTuple):
    limit: int
    remaining: int
    reset_s: float
    """Until all that was used has left the window."""


class Rates:
    """Counts over the last 60 seconds. Replicas share their counts as `Quotas` does, with the same fallback."""

    def __init__(self, kv_store: KeyValueStore, application: str, policies: Policies) -> None:
        self._kv_store = kv_store
        self._policies = policies
        self._prefix = folder("rates", application)
        self._key = self._prefix + uuid.uuid4().hex[:12]
        self._own: Use = {kind: defaultdict(lambda: defaultdict(int)) for kind in ("requests", "tokens")}
        self._others: list[Use] = []
        self._is_changed = False
        self._exchanging = asyncio.Lock()
        self._next_exchange: asyncio.Task[None] | None = None

    def allowance(self, name: str) -> "Allowance | None":
        """None for a key without such limits, whose requests then cost nothing here."""
        policy = self._policies.of(name)
        limits: dict[Kind, int | None] = {"requests": policy.requests_per_minute, "tokens": policy.tokens_per_minute}
        return (
            Allowance(self, name, {k: limit for k, limit in limits.items() if limit}) if any(limits.values()) else None
        )

    def add(self, name: str, kind: Kind, amount: int, second: int | None = None) -> None:
        self._own[kind][name][second or int(time())] += amount
        self._is_changed = True

    async def take(self, name: str, kind: Kind, amount: int, limit: int) -> None:
        """Counts the amount if anything is left of the limit. So a prompt may be larger than a minute's tokens."""
        second, before = int(time()), _recent([self._own], name, kind)
        if before.total() < limit:
            self.add(name, kind, amount, second)
            await self._exchange()  # Of two replicas that race for the rest, at least one now sees the other.
            if before.total() + _recent(self._others, name, kind).total() < limit:
                return
            self.add(name, kind, -amount, second)
        raise _refusal(kind, limit, before + _recent(self._others, name, kind))

    def check(self, name: str, kind: Kind, limit: int) -> None:
        """Refuses by what is known here already."""
        if (used := _recent([self._own, *self._others], name, kind)).total() >= limit:
            raise _refusal(kind, limit, used)

    def balance(self, name: str, kind: Kind, limit: int) -> Balance:
        used = _recent([self._own, *self._others], name, kind)
        return Balance(limit, max(limit - used.total(), 0), max(max(used, default=0) + WINDOW_S - time(), 0))

    async def keep(self) -> None:
        """Publishes the tokens of running replies, until cancelled."""
        while True:
            await asyncio.sleep(PUBLISH_S)
            if self._is_changed:
                await self._exchange()

    async def _exchange(self) -> None:
        """All who ask while one exchange is under way share the next."""
        if self._next_exchange is None:
            self._next_exchange = asyncio.create_task(self._publish_and_read(), context=contextvars.Context())
        await asyncio.shield(self._next_exchange)

    async def _publish_and_read(self) -> None:
        async with self._exchanging:
            self._next_exchange, self._is_changed, since = None, False, time() - WINDOW_S
            for by_name in self._own.values():
                for name, seconds in list(by_name.items()):
                    for second in [second for second in seconds if second <= since]:
                        del seconds[second]
                    if not seconds:
                        del by_name[name]
            with suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(_TIMEOUT_S):
                    await self._kv_store.put(self._key, msgspec.json.encode([time(), self._own]))
                    found = await self._kv_store.read(self._prefix)
                    others = {k: msgspec.json.decode(v, type=tuple[float, Use]) for k, v in found.items()}
                    self._others = [use for key, (_, use) in others.items() if key != self._key]
                    for key in (key for key, (at, _) in others.items() if at < since - WINDOW_S):
                        await self._kv_store.delete(key)


class Allowance:
    """One request's use of its key's limits."""

    def __init__(self, rates: Rates, name: str, limits: dict[Kind, int]) -> None:
        self._rates = rates
        self._name = name
        self._limits = limits
        self.tokens = 0
        """How many of the request's have been counted."""

    async def admit(self) -> None:
        if limit := self._limits.get("tokens"):
            self._rates.check(self._name, "tokens", limit)
        if limit := self._limits.get("requests"):
            await self._rates.take(self._name, "requests", 1, limit)

    async def reserve(self, tokens: int) -> None:
        """Only a request's first prompt can be refused, so that no reply breaks off half-way."""
        if not self.tokens and (limit := self._limits.get("tokens")):
            await self._rates.take(self._name, "tokens", tokens, limit)
            self.tokens = tokens

    def count(self, total: int) -> None:
        """`total` is all that the request has used so far."""
        if total > self.tokens and "tokens" in self._limits:
            self._rates.add(self._name, "tokens", total - self.tokens)
            self.tokens = total

    def balances(self) -> dict[Kind, Balance]:
        return {kind: self._rates.balance(self._name, kind, limit) for kind, limit in self._limits.items()}


def _recent(uses: list[Use], name: str, kind: Kind) -> Counter[int]:
    since, used = time() - WINDOW_S, Counter[int]()
    for use in uses:
        used.update({second: count for second, count in use[kind].get(name, {}).items() if count and second > since})
    return used


def _refusal(kind: Kind, limit: int, used: Counter[int]) -> RateLimited:
    left, wait_s = used.total(), 1
    for second in sorted(used):
        if left >= limit:
            left, wait_s = left - used[second], min(max(math.ceil(second + WINDOW_S - time()), 1), WINDOW_S)
    error = RateLimited(f"This key may use {limit:,} {kind} per minute. Try again in {wait_s} s.")
    error.retry_after_s = wait_s
    return error
