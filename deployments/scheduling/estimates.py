"""What a scheduler learns from its traffic and its engine, so that none of it needs a setting."""

import math
from bisect import bisect_left, insort
from collections import deque

from deployments.contracts.capacity import Capacity

_PAUSES = 256
_LEASE_QUANTILE = 0.8
_LEASE_MARGIN = 1.15
_FIRST_TURNS_DECAY = 0.99
_PREFILL_DECAY = 0.95
_LOWEST_SHARE = 0.25
_FUTILE_MISSES = 20
_RECOVERY = 0.0005
_BUSY_LINK = 0.8


class Pauses:
    """The latest times from the end of a reply to its conversation's next turn."""

    def __init__(self, max_hold_s: float) -> None:
        self.lease_s = max_hold_s / 16
        """How long a conversation keeps its place between turns: somewhat longer than most pauses."""
        self.median_s = 0.0
        self._max_hold_s = max_hold_s
        self._latest: deque[float] = deque()
        self._sorted: list[float] = []
        self._first_turns = self._second_turns = 8.0

    @property
    def follow_first_turns(self) -> bool:
        """False where long prompts are seldom continued, as in batch jobs. Keeping places for them would be a waste."""
        return 4 * self._second_turns >= self._first_turns

    def add_first_turn(self) -> None:
        self._first_turns = self._first_turns * _FIRST_TURNS_DECAY + 1
        self._second_turns *= _FIRST_TURNS_DECAY

    def add(self, seconds: float, is_first: bool) -> None:
        self._second_turns += is_first
        self._latest.append(seconds)
        insort(self._sorted, seconds)
        if len(self._latest) > _PAUSES:
            del self._sorted[bisect_left(self._sorted, self._latest.popleft())]
        if (count := len(self._sorted)) >= _PAUSES // 8:
            self.median_s = self._sorted[count // 2]
            lease_s = _LEASE_MARGIN * self._sorted[int(_LEASE_QUANTILE * count)]
            self.lease_s = min(max(lease_s, self._max_hold_s / 240), self._max_hold_s / 4)


class HistorySize:
    """The size of the prompts that the latest tokens came in, so that many short requests hardly lower it."""

    def __init__(self, cache_tokens: int) -> None:
        self._usual = 0.0
        self._weight = 0
        self._max_weight = 4 * cache_tokens

    def add(self, tokens: int) -> None:
        self._weight = max(min(self._weight + tokens, self._max_weight), tokens, 1)
        self._usual += (tokens - self._usual) * tokens / self._weight

    def is_short(self, tokens: int) -> bool:
        return 8 * tokens <= self._usual


class PrefillTime:
    """How long the engine takes to read a history, amid its other work."""

    def __init__(self) -> None:
        self._seconds = self._tokens = 0.0
        self._ended_at = -math.inf

    def add(self, tokens: int, admitted_at: float, now: float) -> None:
        """An engine reads long prompts one after another, so each begins when the one before has ended."""
        self._seconds = self._seconds * _PREFILL_DECAY + now - max(admitted_at, self._ended_at)
        self._ended_at = now
        self._tokens = self._tokens * _PREFILL_DECAY + tokens

    def seconds(self, tokens: float) -> float:
        """This is 0 until a prefill has been timed."""
        return tokens * self._seconds / (self._tokens or 1)


class Room:
    """How many tokens the engine really keeps for conversations, judged by the cached counts that it reports.

    That is less than its capacity if a model's layers fill the cache unevenly, or if the host tier is too slow.
    """

    def __init__(self, capacity: Capacity) -> None:
        self._first_tier = capacity.tokens
        self._most = max(capacity.tokens, capacity.host_tokens)
        self.tokens = float(self._most)
        self._futile_misses = 0
        self._reloads_at, self._reload_s = -math.inf, 0.0

    @property
    def is_futile(self) -> bool:
        """Whether histories are lost however few there are, so that holding gains nothing."""
        return self._futile_misses >= _FUTILE_MISSES

    def add_hit(self) -> None:
        self._futile_misses = 0
        self.tokens = min(self.tokens + _RECOVERY * self._most, self._most)

    def add_miss(self, lost: int) -> None:
        lowest = _LOWEST_SHARE * self._first_tier
        self._futile_misses += self.tokens <= lowest
        self.tokens = max(self.tokens - lost / 2, lowest)

    def add_reloads(self, total_s: float, now: float, window_s: float, in_use: int) -> None:
        """The host tier counts only as far as its link keeps up. `total_s` is the time that all copies have taken."""
        if now - self._reloads_at >= window_s:
            if total_s - self._reload_s > _BUSY_LINK * (now - self._reloads_at):
                self.tokens = min(self.tokens, max(0.9 * min(self.tokens, in_use), self._first_tier))
            self._reloads_at, self._reload_s = now, total_s
