"""How full the Generate replicas' KV caches are, as one caller knows it."""

import random
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping

from deployments.contracts.capacity import Demand

Demands = Mapping[str, Demand]
"""The latest report of each replica that has a capacity, by its id. Each report is a new object."""

_SCARCE = 0.5
"""Room decides once any cache would be this full."""
_CLEAR = 0.8
"""A conversation moves only to a cache that is then less full than this, so that it has no reason to move back."""
_SHORT = 1 / 256
"""A prompt that takes less than this share of a cache is not placed by room."""
_PREFILL_WEIGHT = 4
"""What a replica lacks of a prompt takes room and must also be prefilled, so it counts several times in a choice."""
_DEPARTURE_S = 30
"""A replica is not told that a conversation has moved, and counts it for about this long."""


class Room:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._demands: Demands = {}
        self._sent: Counter[str] = Counter()
        """The new tokens that each replica was sent since its report."""
        self._departures: deque[tuple[float, str, int]] = deque()
        """When a conversation moved, from where, and its tokens."""

    def update(self, demands: Demands) -> None:
        for replica in [replica for replica in self._sent if demands.get(replica) is not self._demands[replica]]:
            del self._sent[replica]
        self._demands = demands

    def add(self, replica: str, tokens: int) -> None:
        if replica in self._demands:
            self._sent[replica] += tokens

    def decides(self, replicas: Collection[str], tokens: int) -> bool:
        """Whether a prompt of this length is to be placed by room, and not by the queues."""
        if not all(replica in self._demands for replica in replicas):
            return False
        is_long = tokens >= _SHORT * min(self._demands[replica].capacity for replica in replicas)
        return is_long and any(self._fill(replica, tokens) >= _SCARCE for replica in replicas)

    def least_full(self, replicas: Collection[str], tokens: int, holders: Collection[str] = (), shared: int = 0) -> str:
        """The `holders` have the prompt's first `shared` tokens."""

        def fill(replica: str) -> tuple[float, float]:
            saved = _PREFILL_WEIGHT * shared if replica in holders else 0
            return self._fill(replica, tokens - saved), random.random()

        return min(replicas, key=fill)

    def stay_or_move(self, home: str, replicas: Collection[str], tokens: int) -> str:
        """A conversation leaves only a cache that overflows, and only for one that clearly has room."""
        now = self._clock()
        while self._departures and self._departures[0][0] < now - _DEPARTURE_S:
            self._departures.popleft()
        departed = sum(moved for _, source, moved in self._departures if source == home)
        if self._fill(home, -departed) <= 1 or self._fill(other := self.least_full(replicas, tokens), tokens) >= _CLEAR:
            return home
        self._departures.append((now, home, tokens))
        return other

    def _fill(self, replica: str, more: int) -> float:
        demand = self._demands[replica]
        return (demand.working_set + self._sent[replica] + more) / demand.capacity
