"""The last unstored response of each lane of a WebSocket, so that the next turn need send only its new items."""

from typing import NamedTuple

from deployments.runtime.memory import Cache, size_of
from serve_app.api.responses.history import for_cache
from serve_app.http.sockets import Turn
from serve_app.store.records import Item


class Remembered(NamedTuple):
    items: list[Item]
    """The response's whole input, and then its output."""
    size: int


class SocketMemory:
    """It shares the bound of the replica's caches. A client whose response was evicted sends its history again."""

    def __init__(self) -> None:
        self._responses: Cache[tuple[str, str], Remembered] = Cache("socket_responses")

    def recall(self, turn: Turn | None, response_id: str | None) -> Remembered | None:
        return self._responses.get((turn.socket_id, response_id)) if turn and response_id else None

    def keep(
        self, turn: Turn, response_id: str, given: list[Item], output: list[Item], base: Remembered | None
    ) -> None:
        """`base` is what `given` begins with."""
        items = given + list(map(for_cache, output))
        size = size_of(items[len(base.items) :], is_sent=True) + base.size if base else size_of(items, is_sent=True)
        key = turn.socket_id, response_id
        self._responses.put(key, Remembered(items, size), size)
        turn.hold(lambda: self._responses.discard(key))
