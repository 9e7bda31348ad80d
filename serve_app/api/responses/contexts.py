"""Reading what a request builds on, a previous response or a conversation, at the cost of what is new in it.

The store is asked every time whether the owner can still see it, so the caches can never bring back what was deleted or
has expired. The methods here run in the store's threads.
"""

from bisect import bisect_left
from dataclasses import dataclass, field, replace

from sqlalchemy import Connection

from deployments.runtime.memory import Cache, size_of
from serve_app.api.responses.history import for_cache
from serve_app.api.responses.ids import response_of, with_given_ids
from serve_app.api.responses.items import as_history
from serve_app.store import conversations, turns
from serve_app.store.records import Item, ItemHistory, Turn

_MAX_TURNS_PER_QUERY = 256


@dataclass(frozen=True)
class _Conversation:
    length: int = 0
    positions: list[int] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)
    size: int = 0


class Contexts:
    def __init__(self) -> None:
        self._turns: Cache[str, Turn] = Cache("stored_turns")
        """Only turns that have ended, because those never change."""
        self._conversations: Cache[str, _Conversation] = Cache("stored_conversations")

    def of_response(
        self, connection: Connection, owner: str, response_id: str
    ) -> tuple[list[Item], list[Item] | None] | None:
        """Returns a response's whole input, history included, and its output, which is None while it runs."""
        if (last := self._turns.get(response_id)) is None:
            last = (stored := turns.get(connection, owner, response_id)) and self._kept(stored)
        elif not turns.is_visible(connection, owner, response_id):
            last = None
        if last is None:
            return None
        chain, limit = [last], 2
        read: dict[str, Turn] = {}
        while parent_id := chain[-1].parent_id:
            if (turn := self._turns.get(parent_id)) is None:
                if parent_id not in read:
                    # Other replicas have usually served only the last few turns.
                    limit = min(limit * 4, _MAX_TURNS_PER_QUERY)
                    if parent_id not in (read := turns.chain(connection, parent_id, limit)):
                        return None  # The response was deleted meanwhile.
                turn = self._kept(read[parent_id])
            chain.append(turn)
        items: list[Item] = []
        if conversation_id := chain[-1].conversation_id:
            if (found := self._conversation(connection, conversation_id)) is None:
                return None
            items = found[1].items[: bisect_left(found[1].positions, chain[-1].conversation_length)]
        for turn in chain[:0:-1]:
            items += turn.input
            items += turn.output or ()
        return items + last.input, last.output

    def of_conversation(self, connection: Connection, owner: str, conversation_id: str) -> ItemHistory | None:
        found = self._conversation(connection, conversation_id)
        if found is None or found[0] != owner:
            return None
        return ItemHistory(found[1].items, conversation_id=conversation_id, conversation_length=found[1].length)

    def referenced(self, connection: Connection, owner: str, item_ids: list[str]) -> dict[str, Item]:
        """Returns stored items by id, up to the first of `item_ids` that names none."""
        outputs = turns.outputs(connection, owner, set(filter(None, map(response_of, item_ids))))
        found = {item["id"]: as_history(item) for item in outputs}
        wanted = set(item_ids)
        for item_id in item_ids:
            if item_id not in found:  # An input may be a whole history, so it is read only if it is needed.
                turn = turns.get(connection, owner, response_of(item_id) or "")
                given = with_given_ids(turn.input, turn.id) if turn else []
                found.update((item["id"], item) for item in given if item["id"] in wanted and item["id"] not in found)
            if item_id not in found:
                break
        return found

    def _kept(self, turn: Turn) -> Turn:
        given = list(map(for_cache, with_given_ids(turn.input, turn.id)))
        turn = replace(turn, input=given, output=turn.output and [for_cache(as_history(item)) for item in turn.output])
        if turn.output is not None:
            self._turns.put(turn.id, turn, size_of(vars(turn), is_sent=True))
        return turn

    def _conversation(self, connection: Connection, conversation_id: str) -> tuple[str | None, _Conversation] | None:
        """Returns the owner and the items. They are only ever appended or deleted, so a count shows a change."""
        known = self._conversations.get(conversation_id) or _Conversation()
        tail = conversations.tail(connection, conversation_id, known.length)
        if tail and tail.earlier != len(known.items):
            known, tail = _Conversation(), conversations.tail(connection, conversation_id, 0)
        if tail is None:
            self._conversations.discard(conversation_id)
            return None
        if tail.length != known.length:
            new = list(map(for_cache, tail.items))
            size = known.size + size_of([new, tail.positions], is_sent=True)
            known = _Conversation(tail.length, known.positions + tail.positions, known.items + new, size)
            self._conversations.put(conversation_id, known, size)
        return tail.owner, known
