"""Whatever clients do: nothing starves, nothing leaks, and the capacity is respected."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from deployments.scheduling import conversations
from deployments.scheduling.policy import FILL
from deployments.scheduling.prefixes import PrefixSet
from tests.support.scheduling import LETTER, Replica, turn_of

MAX_HOLD_S = 24
LETTERS = 100
ANY = st.integers(0, 1000)


class Clients(RuleBasedStateMachine):
    """The engine reads each prompt at once, so no prefill excuses a late admission."""

    def __init__(self):
        super().__init__()
        self.replica = Replica(LETTERS, MAX_HOLD_S, batch_letters=4)
        self.scheduler = self.replica.scheduler
        self.histories = [""]
        self.open = []
        self.started = set()

    @rule(
        base=ANY,
        kept=st.sampled_from([0, 5, 20, 200, 200, 200]),
        letter=st.sampled_from("abcdefgh"),
        count=st.sampled_from([0, 1, 3, 25, 40, 120]),
        owner=st.sampled_from([None, "one", "two"]),
        priority=st.integers(-1, 1),
    )
    def send(self, base, kept, letter, count, owner, priority):
        history = (self.histories[base % len(self.histories)][:kept] + letter * count)[:120] or "z"
        self.histories.append(history)
        cache, before = self.scheduler.cache, dict(self.scheduler.cache.residents)
        self.scheduler.arrive(turn := turn_of(history, owner=owner, priority=priority), self.replica.now)
        self.open.append(turn)
        if turn.conversation in before and turn.conversation in cache.residents:
            assert turn.admitted_at is not None
        elif turn.admitted_at is not None and turn.cold > 15 * LETTER:
            assert cache.cached.tokens <= FILL * LETTERS * LETTER
        self.advance()

    @precondition(lambda self: self.open)
    @rule(which=ANY, generated=st.integers(0, 3 * LETTER))
    def end(self, which, generated):
        turn = self.open.pop(which % len(self.open))
        turn.generated = generated * (turn in self.started)
        self.scheduler.end(turn, self.replica.now)
        self.advance()

    @rule(ticks=st.sampled_from([1, 8, 60]))
    def wait(self, ticks):
        for _ in range(ticks):
            self.replica.now += self.scheduler.tick_s
            self.advance()

    def advance(self):
        cache = self.scheduler.cache
        while True:
            for turn in self.open:
                if turn.admitted_at is not None and turn not in self.started:
                    self.started.add(turn)
                    self.scheduler.first_token(turn, turn.shared, self.replica.now)
            if not (admitted := self.scheduler.advance(self.replica.now)):
                return
            # Only running turns, which the engine queues by itself, may take more than the cache.
            if len(admitted) == 1 and cache.idle:
                assert cache.cached.tokens <= LETTERS * LETTER

    @invariant()
    def nothing_starves(self):
        assert set(self.scheduler.held) == {turn for turn in self.open if turn.admitted_at is None}
        assert all(self.replica.now - turn.arrived_at <= MAX_HOLD_S + 1e-6 for turn in self.scheduler.held)
        assert self.scheduler.cache.running or not self.scheduler.held

    @invariant()
    def the_books_agree(self):
        cache, recount = self.scheduler.cache, PrefixSet()
        present = [*cache.idle, *(turn.conversation for turn in cache.running)]
        for conversation in present:
            recount.put(conversation, conversation.hashes, conversation.tokens)
        assert (cache.cached.tokens, len(cache.cached)) == (recount.tokens, len(present))
        assert all(resident in cache.kept and resident in cache.cached for resident in cache.residents)

    def teardown(self):
        """Nothing leaks."""
        while self.open:
            self.end(0, 0)
        self.wait(61)
        cache, known = self.scheduler.cache, self.scheduler.conversations
        assert not any((cache.residents, cache.idle, cache.running, cache.kept, cache.cached))
        assert (cache.kept.tokens, cache.cached.tokens, self.scheduler._prefilling) == (0, 0, {})
        assert len(known) == len(known._gone)


TestClients = Clients.TestCase
TestClients.settings = settings(max_examples=100, stateful_step_count=40)


def test_the_memory_of_past_conversations_is_bounded(monkeypatch):
    monkeypatch.setattr(conversations, "MAX_REMEMBERED", 30)
    for letters, most in ((1, 30), (80, 20)):
        replica = Replica(LETTERS)
        for number in range(50):
            replica.run(chr(1000 + number) * letters)
            replica.wait(16)
        assert len(replica.scheduler.conversations) == most
