"""Chooses among a replica's data-parallel ranks, each of which has a cache of its own."""

from deployments.scheduling.conversations import Turn
from deployments.scheduling.policy import Scheduler


def choose_rank(schedulers: list[Scheduler], turn: Turn) -> int:
    """A conversation stays on its rank. A new one goes where there is most room, or if all have plenty, least work."""
    if len(schedulers) == 1:
        return 0

    def burden(rank: int) -> tuple[int, float, int]:
        scheduler = schedulers[rank]
        cache, (_, shared) = scheduler.cache, scheduler.conversations.find(turn.hashes)
        wanted = cache.tokens_with(cache.kept, turn) + sum(held.cold for held in scheduler.held)
        return -shared, max(wanted / scheduler.room.tokens, 0.5), len(cache.running)

    return min(range(len(schedulers)), key=burden)
