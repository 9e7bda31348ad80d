"""Which histories take up an engine's cache, and which of them have a place there."""

from collections.abc import Callable

from deployments.scheduling.conversations import Conversation, Turn
from deployments.scheduling.prefixes import PrefixSet


class Occupancy:
    """An engine evicts what was used least recently, and cannot be told otherwise.

    So a history without a place is not free room at once. It is so only when every idle resident has been used later.
    """

    def __init__(self, on_gone: Callable[[Conversation], None]) -> None:
        self.residents: dict[Conversation, float] = {}
        """Each with the time when it got its place."""
        self.kept: PrefixSet[Conversation] = PrefixSet()
        """The residents, and the short requests that take room beside them."""
        self.cached: PrefixSet[Conversation] = PrefixSet()
        """Those, and the former residents that the engine would not yet evict first."""
        self.idle: dict[Conversation, float] = {}
        """The cached ones that have no running turn, with the time of their last use, oldest first."""
        self.running: dict[Turn, None] = {}
        self._on_gone = on_gone

    def growth(self) -> int:
        """What the running turns have added to their histories so far."""
        return sum(turn.generated for turn in self.running)

    def tokens_with(self, histories: PrefixSet[Conversation], turn: Turn) -> int:
        """What `kept` or `cached` would take with one more turn."""
        return histories.tokens + self.growth() + turn.tokens - histories.shared(turn.hashes)

    def start(self, turn: Turn, placed_at: float | None) -> None:
        conversation = turn.conversation
        self.running[turn] = None
        self.idle.pop(conversation, None)
        if placed_at is not None:
            self.residents.setdefault(conversation, placed_at)
        for histories in (self.kept, self.cached):
            histories.put(conversation, turn.hashes, turn.tokens)

    def end(self, turn: Turn, now: float) -> None:
        conversation = turn.conversation
        del self.running[turn]
        self.idle[conversation] = now
        for histories in (self.kept, self.cached):
            if conversation in histories:
                histories.resize(conversation, conversation.tokens)

    def retire(self, conversation: Conversation) -> None:
        """Take away a conversation's place. A turn that is running goes on."""
        self.residents.pop(conversation, None)
        self.kept.discard(conversation)

    def expire(self, used_before: float) -> None:
        """Count as free room the residents that have been idle since before a time, and what is older than the rest."""
        while self.idle:
            oldest, used_at = next(iter(self.idle.items()))
            if oldest in self.residents and used_at >= used_before:
                return
            self.evict_oldest()

    def evict_oldest(self) -> None:
        del self.idle[oldest := next(iter(self.idle))]
        self.retire(oldest)
        self.cached.discard(oldest)
        self._on_gone(oldest)
