"""Whose claim to a place is stronger, by API key and by `priority`. As in vLLM, a lower value goes first."""

import math
from collections import Counter
from collections.abc import Collection, Mapping

from deployments.scheduling.conversations import Conversation, Turn


class Shares:
    """Keys share the places by their weights. A higher priority takes more, but leaves each key half of its share."""

    def __init__(self, residents: Mapping[Conversation, float], held: Collection[Turn]) -> None:
        """`residents` has the time when each got its place."""
        self._residents = residents
        self._places = Counter(conversation.owner for conversation in residents)
        self._weights = {each.owner: each.weight for each in residents} | {turn.owner: turn.weight for turn in held}
        total = 2 * sum(self._weights.values())
        self._assured = {owner: max(len(residents) * weight // total, 1) for owner, weight in self._weights.items()}

    def order(self, turn: Turn) -> tuple[bool, int, float, float]:
        """The held turn with the lowest value is next."""
        places = self._places[turn.owner]
        return places >= self._assured[turn.owner], turn.priority, places / self._weights[turn.owner], turn.deadline

    def first_to_leave(self, now: float) -> list[Conversation]:
        """Of the residents with the weakest claim, the half that have had their places longest, in that order.

        A long history stays somewhat longer, because each of its tokens costs more to prefill again.
        """
        weakest = max(map(self._excess, self._residents), default=None)
        equals = [each for each in self._residents if self._excess(each) == weakest]
        equals.sort(key=lambda each: (self._residents[each] - now) / math.sqrt(each.tokens))
        return equals[: len(equals) // 2 + 1]

    def outranked_by(self, turn: Turn) -> Conversation | None:
        outranked = (each for each in self._residents if self._outranks(turn, each))
        return max(outranked, key=lambda each: (self._excess(each), -self._residents[each]), default=None)

    def remove(self, resident: Conversation) -> None:
        self._places[resident.owner] -= 1

    def _excess(self, resident: Conversation) -> tuple[bool, int, float]:
        places = self._places[resident.owner]
        return places > self._assured[resident.owner], resident.priority, places / self._weights[resident.owner]

    def _outranks(self, turn: Turn, resident: Conversation) -> bool:
        """Whether a turn may take a resident's place at once. The resident then cannot take it back."""
        if turn.owner == resident.owner:
            return turn.priority < resident.priority
        own, others = self._places[turn.owner], self._places[resident.owner]
        if others <= self._assured[resident.owner]:
            return False
        if turn.priority == resident.priority:
            return (own + 1) / self._weights[turn.owner] <= (others - 1) / self._weights[resident.owner]
        return turn.priority < resident.priority or own < self._assured[turn.owner]
