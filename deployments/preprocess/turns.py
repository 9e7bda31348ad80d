"""Drops the oldest turns of a conversation that exceeds the context window."""

from bisect import bisect_left
from collections.abc import Callable

from deployments.contracts.request import Message


def newest_that_fit(messages: list[Message], fits: Callable[[list[Message]], bool]) -> list[Message]:
    """Return the longest end of the conversation that fits, or the shortest meaningful one if none does.

    The leading system messages and the last user message always stay, and a call is never separated from its result.
    Whole exchanges are dropped first, and then the oldest rounds of the tool loop in progress.
    """
    head = next((place for place, message in enumerate(messages) if message.role != "system"), len(messages))
    users = [place for place, message in enumerate(messages) if message.role == "user"]
    last_user = users[-1] if users else head - 1
    rounds = [place for place in range(last_user + 1, len(messages)) if messages[place].role == "assistant"]
    cuts = sorted({head, *users, *rounds[1:]})

    def kept(cut: int) -> list[Message]:
        question = [messages[last_user]] if users and cut > last_user else []
        return messages[:head] + question + messages[cut:]

    return kept(cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: fits(kept(cut)))])
