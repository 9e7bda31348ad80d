"""Decides which turns go to one engine and which are held, so that the histories of the former stay cached.

A resident conversation's turns go straight through. The others wait for room, or until their time is nearly up, and
then a resident gives up its place. Each such rotation costs a prefill, so it is made as late as the bound allows.
"""

from deployments.contracts.capacity import Capacity, Demand
from deployments.scheduling.conversations import Conversation, Conversations, Turn
from deployments.scheduling.estimates import HistorySize, Pauses, PrefillTime, Room
from deployments.scheduling.fairness import Shares
from deployments.scheduling.occupancy import Occupancy
from deployments.scheduling.prefixes import PrefixSet
from deployments.scheduling.queue import HeldQueue

FILL = 0.96
"""The share of the room up to which conversations are admitted. The rest is for their growth."""
OVERFULL = 0.99
"""The share at which a resident must leave."""
PREFILL_BATCHES = 3
"""How many steps of long prefills may queue in the engine, where a resident's turn would wait behind them."""
_REMEMBERED_CACHES = 16


class Scheduler:
    """Report each turn's arrival, first token and end. Call `advance` after each, and every `tick_s` of a hold."""

    def __init__(self, capacity: Capacity, max_hold_s: float) -> None:
        self.tick_s = min(max_hold_s / 240, 1)
        self.room = Room(capacity)
        self.pauses = Pauses(max_hold_s)
        self.conversations = Conversations(_REMEMBERED_CACHES * int(self.room.tokens))
        self.cache = Occupancy(self._let_go)
        self._batch_tokens = capacity.batch_tokens
        self._max_hold_s = max_hold_s
        self._history = HistorySize(capacity.tokens)
        self._prefill = PrefillTime()
        self._queue = HeldQueue(max_hold_s, self._prefill)
        self.held = self._queue.turns
        self._prefilling: dict[Turn, None] = {}
        """The newly admitted turns with a long prefill that have had no token yet."""

    def arrive(self, turn: Turn, now: float) -> None:
        """The turn is held unless this sets its `admitted_at`."""
        self.cache.expire(now - self.pauses.lease_s)
        self._history.add(turn.tokens)
        self.conversations.recognise(turn)
        conversation, turn.arrived_at = turn.conversation, now - turn.waited_s
        turn.cold = turn.tokens - self.cache.kept.shared(turn.hashes)
        if conversation.waiting_since is not None:
            if now - conversation.idle_since <= self.pauses.lease_s:
                turn.arrived_at = min(turn.arrived_at, conversation.waiting_since)
        elif conversation.turns and not self._history.is_short(conversation.tokens):
            self.pauses.add(now - conversation.idle_since, is_first=conversation.turns == 1)
        conversation.is_busy, conversation.waiting_since = True, None
        if conversation in self.cache.residents or self._history.is_short(turn.cold) or self._has_free_room(turn):
            self._admit(turn, now)
        else:
            self.conversations.remember(conversation)
            turn.deadline = turn.arrived_at + (self.pauses.lease_s if self._is_heir(turn) else self._max_hold_s)
            self.held.append(turn)

    def first_token(self, turn: Turn, cached_tokens: int | None, now: float) -> int:
        """Return how many tokens were prefilled again. `cached_tokens` is None if the turn may not use the cache."""
        assert turn.admitted_at is not None
        self._prefilling.pop(turn, None)
        if not self._history.is_short(read := turn.tokens - (cached_tokens or 0)):
            self._prefill.add(read, turn.admitted_at, now)
        turn.conversation.turns += 1
        if turn.conversation.turns == 1 and not self._history.is_short(turn.tokens):
            self.pauses.add_first_turn()
        if cached_tokens is None:
            return 0
        lost = max(turn.shared - cached_tokens, 0)
        if turn.is_expected_to_hit:
            if self._history.is_short(lost):
                self.room.add_hit()
            elif self.cache.cached.tokens <= self.room.tokens or len(self.cache.residents) == 1:
                self.room.add_miss(lost)
        return lost

    def end(self, turn: Turn, now: float) -> None:
        """For every turn, also one that failed or was cancelled while held."""
        conversation = turn.conversation
        conversation.is_busy, conversation.idle_since = False, now
        if turn.admitted_at is None:
            self.held.remove(turn)
            conversation.waiting_since = turn.arrived_at
            if conversation not in self.cache.cached:
                self._let_go(conversation)
            return
        self._prefilling.pop(turn, None)
        conversation.tokens = turn.tokens + turn.generated
        self.cache.end(turn, now)
        if conversation.turns <= 1 and not self.pauses.follow_first_turns:
            self.cache.retire(conversation)

    def advance(self, now: float) -> list[Turn]:
        """Return the held turns that are admitted now."""
        self.cache.expire(now - self.pauses.lease_s)
        if (self.held or self.cache.kept.tokens > FILL * self.room.tokens) and self._is_worth_holding():
            shares = Shares(self.cache.residents, self.held)
            self._displace(shares)
            self._make_room(shares, now)
            self.cache.expire(now - self.pauses.lease_s)
        admitted: list[Turn] = []
        while self.held and (turn := self._next(now)):
            self.held.remove(turn)
            self._admit(turn, now)
            admitted += [turn, *self._admit_forks(turn, now)]
        return admitted

    def demand(self, now: float) -> Demand:
        self.cache.expire(now - self.pauses.lease_s)
        if not self._is_worth_holding():
            return Demand()
        wanted: PrefixSet[Conversation | Turn] = PrefixSet()
        for resident in self.cache.residents:
            wanted.put(resident, resident.hashes, resident.tokens)
        for turn in self.held:
            wanted.put(turn, turn.hashes, turn.tokens)
        return Demand(len(self.cache.residents), len(self.held), wanted.tokens, int(FILL * self.room.tokens))

    def has_residents(self, now: float) -> bool:
        self.cache.expire(now - self.pauses.lease_s)
        return bool(self.cache.residents)

    def _has_free_room(self, turn: Turn) -> bool:
        is_in_order = not self.held and (turn.cold <= self._batch_tokens or self._may_prefill(turn))
        return (is_in_order and self._fits(turn)) or not self._is_worth_holding()

    def _is_heir(self, turn: Turn) -> bool:
        """Whether the turn is a resident's rewritten history, and gets that one's place.

        It does if it is much smaller, as after compaction, or if the resident's rotation was still far off.
        """
        residents = self.cache.residents
        name = turn.hint, turn.owner
        named = [each for each in residents if turn.hint is not None and (each.hint, each.owner) == name]
        origins = named or self.cache.kept.closest(turn.hashes)[1]
        if turn.conversation.turns or len(origins) != 1 or (origin := origins[0]).is_busy or origin not in residents:
            return False
        older = sum(placed_at < residents[origin] for placed_at in residents.values())
        return 2 * turn.tokens <= origin.tokens or 2 * older >= len(residents)

    def _next(self, now: float) -> Turn | None:
        start, most_urgent = self._queue.schedule()[0]
        if not self._is_worth_holding():
            return most_urgent
        turn = min(self.held, key=Shares(self.cache.residents, self.held).order)
        if now + self._prefill.seconds(turn.cold) + self.tick_s >= start:
            turn = most_urgent
        if not self._may_prefill(turn):
            return None
        if not self._fits(turn):
            # Holding gains nothing while the engine has nothing else to do.
            if now + self.tick_s < start and self.cache.running:
                return None
            while self.cache.idle and self.cache.tokens_with(self.cache.cached, turn) > OVERFULL * self.room.tokens:
                self.cache.evict_oldest()
        return turn

    def _make_room(self, shares: Shares, now: float) -> None:
        """Retire residents for the turns that are due, a pause ahead, which is how long their room takes to be free."""
        cache = self.cache
        due = self._queue.due_within(min(1.3 * self.pauses.lease_s, self._max_hold_s / 12), now)
        room = (FILL if due else OVERFULL) * self.room.tokens - cache.growth() - sum(turn.cold for turn in due)
        while cache.kept.tokens > room and len(cache.residents) > (0 if due else 1):
            # One that is running would free its room only when its reply ends, which may take minutes.
            if not (leaver := next((each for each in shares.first_to_leave(now) if each in cache.idle), None)):
                return
            shares.remove(leaver)
            cache.retire(leaver)

    def _displace(self, shares: Shares) -> None:
        """Retire the residents whose places the next turn may take at once, by its key or its priority."""
        if not self.held:
            return
        turn = min(self.held, key=shares.order)
        while self.cache.tokens_with(self.cache.kept, turn) > FILL * self.room.tokens:
            if not (leaver := shares.outranked_by(turn)):
                return
            shares.remove(leaver)
            self.cache.retire(leaver)

    def _admit(self, turn: Turn, now: float) -> None:
        conversation, cache = turn.conversation, self.cache
        is_resident = conversation in cache.residents
        turn.admitted_at = now
        turn.cold = turn.tokens - cache.kept.shared(turn.hashes)
        turn.is_expected_to_hit = is_resident and not self._history.is_short(turn.shared)
        placed_at = None if self._history.is_short(turn.tokens) else now
        if not is_resident and placed_at is not None:
            if self._history.is_short(turn.cold):  # A fork rotates with its parent. Alone, neither would free any room.
                placed_at = cache.residents.get(cache.kept.closest(turn.hashes)[1][0], now)
            else:
                self._prefilling[turn] = None
        conversation.hashes, conversation.tokens = turn.hashes, turn.tokens
        conversation.owner, conversation.priority, conversation.hint = turn.owner, turn.priority, turn.hint
        conversation.weight = turn.weight
        self.conversations.remember(conversation)
        cache.start(turn, placed_at)

    def _admit_forks(self, admitted: Turn, now: float) -> list[Turn]:
        """The other choices of a request, and sub-agents with the same history, now need little of their own."""
        forks = []
        for turn in [turn for turn in self.held if turn.hashes[:8] == admitted.hashes[:8]]:
            turn.cold = turn.tokens - self.cache.kept.shared(turn.hashes)
            if self._history.is_short(turn.cold):
                self.held.remove(turn)
                self._admit(turn, now)
                forks.append(turn)
        return forks

    def _is_worth_holding(self) -> bool:
        """Not if the engine loses histories anyway, or if it can prefill its whole cache in the time of one pause.

        Such an engine serves more turns by reading each history again than the residents alone would send.
        """
        return not (self.room.is_futile or 0 < self._prefill.seconds(self.room.tokens) < self.pauses.median_s)

    def _fits(self, turn: Turn) -> bool:
        cache = self.cache
        return all(cache.tokens_with(part, turn) <= FILL * self.room.tokens for part in (cache.kept, cache.cached))

    def _may_prefill(self, turn: Turn) -> bool:
        """Long prefills enter one after another. A second may queue in the engine if that would otherwise fall idle."""
        ahead = sum(other.cold for other in self._prefilling if other.priority <= turn.priority)
        return ahead < PREFILL_BATCHES * self._batch_tokens or len(self.cache.running) < 2

    def _let_go(self, conversation: Conversation) -> None:
        if not conversation.is_busy:
            self.conversations.let_go(conversation)
