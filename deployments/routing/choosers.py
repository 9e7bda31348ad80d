"""Choosing a replica by queue, prefix and room. Each calling replica has its own chooser."""

import random
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

from cachetools import LRUCache

from deployments.contracts.prompt import Affinity
from deployments.routing.block_hashes import BLOCK, prefix_length, sparse
from deployments.routing.room import Room

Queues = Mapping[str, int]
"""How many calls each replica holds, by its id. It has the replicas that can take a call, and is never empty."""

MAX_HASHES = 100_000
"""This takes about 30 MB, and covers at least the latest 10,000 prompts."""
_STARTS_DECAY = 0.99
_COMMON_HITS = 3
_MAX_GROWTH = 4
"""A prompt that is more than this many times as long as its known prefix is not taken for that prefix's next turn."""
_MAX_PUBLISHED = 2048


def shortest(queues: Queues) -> str:
    least = min(queues.values())
    return random.choice([replica for replica, length in queues.items() if length == least])


def _not_overloaded(queues: Queues) -> list[str]:
    least = min(queues.values())
    return [replica for replica, length in queues.items() if length <= 1.5 * least + 8]


def by_key(queues: Queues, key: int | None) -> str:
    """Rendezvous hashing: all callers make the same choice, and a new or lost replica moves only its share of keys."""
    if key is None:
        return shortest(queues)
    return max(_not_overloaded(queues), key=lambda replica: blake2b(f"{key} {replica}".encode()).digest())


@dataclass(slots=True)
class _Prefix:
    holders: tuple[str, ...] = ()
    hits: int = 0
    """How many prompts had this as their longest known prefix."""


def _kept_hashes(affinity: Affinity) -> list[int]:
    return sparse(affinity.block_hashes) + ([] if affinity.hint is None else [affinity.hint])


class PrefixChooser:
    """Sends a prompt where its longest known prefix went, and spreads new conversations.

    A conversation's next turn is the only prompt that continues its last one. A prefix that several prompts continue,
    such as a system prompt, is *common*. Following it always would fill one replica's cache and leave the others empty.

    While the caches have plenty of room, the queues limit both rules. After that the room does, for long prompts.
    """

    def __init__(self, room: Room | None = None) -> None:
        self.room = room or Room()
        self._prefixes: LRUCache[int, _Prefix] = LRUCache(MAX_HASHES)
        self._starts: defaultdict[str, float] = defaultdict(float)
        """How many new conversations each replica was given lately, as a decaying count."""
        self._published_counts: dict[str, int] = {}
        """How many hashes each living replica has published."""

    def choose(self, queues: Queues, affinity: Affinity, lingering: Collection[str] = ()) -> str:
        """The `lingering` replicas are being scaled away, and take only the next turns of their own conversations."""
        known = next(filter(self._prefixes.__contains__, reversed(affinity.block_hashes)), None)
        longest = _Prefix() if known is None else self._prefixes[known]
        longest.hits += 1
        tokens, shared = BLOCK * len(affinity.block_hashes), 0 if known is None else prefix_length(known)
        homes = longest.holders if longest.hits < _COMMON_HITS and tokens <= _MAX_GROWTH * shared else ()
        home = next((replica for replica in reversed(homes) if replica in queues), None)
        kept = _kept_hashes(affinity)
        if homes and homes[-1] in lingering and home is None and not affinity.is_retry:
            chosen = homes[-1]
        elif not self.room.decides(queues, tokens):
            chosen = self._by_queue(queues, affinity, longest)
        elif affinity.is_retry:
            chosen = self.room.least_full(queues.keys() - longest.holders or [random.choice(list(queues))], tokens)
        elif home is not None:
            chosen = self.room.stay_or_move(home, queues, tokens)
        else:
            chosen = self.room.least_full(queues, tokens, longest.holders, shared)
            kept += [] if known is None else [known]  # Or its first holder would seem to be the only one for ever.
        self.room.add(chosen, tokens - shared if chosen in longest.holders else tokens)
        self._remember(chosen, kept)
        return chosen

    def learn(self, published: Mapping[str, Mapping[str, Any]]) -> None:
        """Learn what other callers sent, from each running replica's `RecentPrefixes.published()`."""
        before, self._published_counts = (
            self._published_counts,
            {replica: stats.get("count", 0) for replica, stats in published.items()},
        )
        for replica, count in self._published_counts.items():
            if (new := count - before.get(replica, 0)) > 0:
                self._remember(replica, published[replica]["block_hashes"][-new:])
        for replica in self._starts.keys() - published.keys():
            del self._starts[replica]

    def _by_queue(self, queues: Queues, affinity: Affinity, longest: _Prefix) -> str:
        allowed = _not_overloaded(queues)
        holders = [replica for replica in longest.holders if replica in allowed]
        if affinity.is_retry:
            # The replica that has the prefix is probably the one that failed. The shortest queue would be a bad
            # choice too, because a dead engine has no queue.
            return random.choice([replica for replica in queues if replica not in longest.holders] or list(queues))
        if holders and longest.hits < _COMMON_HITS:
            return min(holders, key=queues.__getitem__)
        if holders and longest.hits == _COMMON_HITS:
            # The prefix has proved common, so the earlier prompts that followed it were new conversations too.
            self._starts[holders[-1]] += _COMMON_HITS - 1
        hinted = self._prefixes.get(affinity.hint) if affinity.hint is not None else None
        return self._start(queues, allowed, hinted.holders[-1:] if hinted else (), holders)

    def _start(self, queues: Queues, allowed: list[str], *preferred: Collection[str]) -> str:
        """Place a new conversation, in the first of the preferred groups that has not had more than its share."""
        starts = self._starts
        fewest = min(starts[replica] for replica in allowed)
        # This bound is tighter than the one on queues, because a conversation stays on its replica for all its turns.
        allowed = [replica for replica in allowed if starts[replica] <= 1.1 * fewest + 2]
        groups = ([replica for replica in group if replica in allowed] for group in preferred)
        group = next(filter(None, groups), allowed)
        chosen = min(group, key=lambda replica: queues[replica] + starts[replica] + random.random() / 2)
        for replica in starts:
            starts[replica] *= _STARTS_DECAY
        starts[chosen] += 1
        return chosen

    def _remember(self, replica: str, block_hashes: Iterable[int]) -> None:
        for block_hash in block_hashes:
            prefix = self._prefixes.get(block_hash) or _Prefix()
            if prefix.holders[-1:] != (replica,):
                others = (holder for holder in prefix.holders if holder != replica and holder in self._published_counts)
                prefix.holders = (*others, replica)
            self._prefixes[block_hash] = prefix


@dataclass
class RecentPrefixes:
    """The hashes of a Generate replica's latest prompts. It publishes them for the callers that did not send them."""

    _block_hashes: deque[int] = field(default_factory=lambda: deque(maxlen=_MAX_PUBLISHED))
    _count: int = 0

    def add(self, affinity: Affinity) -> None:
        self._block_hashes += (block_hashes := _kept_hashes(affinity))
        self._count += len(block_hashes)

    def published(self) -> dict[str, Any]:
        return {"count": self._count, "block_hashes": list(self._block_hashes)}
