"""The scheduler's rules, one at a time. A cache of 100 letters has room for three histories of 30."""

import pytest

from deployments.contracts.capacity import Demand
from deployments.scheduling.ranks import choose_rank
from tests.support.scheduling import LETTER, Replica, turn_of

A, B, C, D, E = (letter * 30 for letter in "abcde")


def is_held(turn):
    return turn.admitted_at is None


@pytest.fixture
def full():
    """A and B are between turns, and C keeps the engine busy."""
    replica = Replica()
    for history in (A, B):
        replica.run(history)
        replica.wait(1)
    replica.start(C)
    return replica


def keep_talking(replica, histories, until, **more):
    """Each sends a turn every 5 s for as long as it is let through."""
    held = set()
    while is_held(until):
        assert replica.now < 1000
        for history in sorted(set(histories) - held):
            if is_held(turn := replica.send(history, **more)):
                held.add(history)
            else:
                replica.first_token(turn)
                replica.end(turn)
        replica.wait(5)
    return held


def test_what_does_not_fit_is_held_while_residents_and_short_requests_pass(full):
    assert is_held(full.send(D))
    assert not is_held(full.send(A + "x"))
    assert not is_held(full.send("hi"))
    assert full.demand() == Demand(resident=3, held=1, working_set=121 * LETTER, capacity=96 * LETTER)


def test_a_shared_system_prompt_counts_once():
    replica = Replica()
    turns = [replica.send("s" * 40 + letter * 10) for letter in "abcdef"]
    assert list(map(is_held, turns)) == [False] * 5 + [True]


def test_a_resident_that_has_gone_quiet_gives_up_its_place(full):
    waiting = full.send(D)
    assert keep_talking(full, [B], until=waiting) == set()
    assert 14 < waiting.admitted_at < 17


def test_the_oldest_resident_is_rotated_out_just_before_the_bound(full):
    waiting = full.send(D)
    keep_talking(full, [A, B], until=waiting)
    assert 215 < waiting.admitted_at - waiting.arrived_at <= 240
    assert [is_held(full.send(history)) for history in (A, B)] == [True, False]


def test_the_time_held_on_a_lost_replica_counts(full):
    keep_talking(full, [A, B], until=full.send(D, waited_s=200))
    assert full.now < 45


def test_a_clients_retry_keeps_its_position(full):
    first, second = full.send(D), (full.wait(1), full.send(E))[1]
    full.end(first)
    again = full.send(D)
    keep_talking(full, [B], until=again)
    assert is_held(second)


def test_an_engine_with_nothing_to_do_holds_nothing():
    replica = Replica()
    for history in (A, B, C, D):
        replica.run(history)
    assert replica.demand().resident == 3


def test_a_fork_and_an_edit_pass_and_take_only_what_is_their_own(full):
    full.send(D)
    assert not any(is_held(full.send(history)) for history in (C + "x", C + "y", C, A[:20] + "z" * 10))
    assert full.demand().working_set == 122 * LETTER


def test_the_choices_of_a_held_request_are_admitted_together(full):
    choices = [full.send(D) for _ in range(3)]
    keep_talking(full, [B], until=choices[0])
    assert len({turn.admitted_at for turn in choices}) == 1


@pytest.mark.parametrize(("history", "hint"), [(A[:5] + "z" * 10, None), ("z" * 15, 7)])
def test_a_compacted_history_gets_its_place_back_before_those_that_waited(full, history, hint):
    full.run(A, hint=hint)
    waiting, compacted = full.send(D), full.send(history, hint=hint)
    keep_talking(full, [B], until=compacted)
    assert full.now < 20
    assert is_held(waiting)


def test_a_higher_priority_takes_a_place_at_once_and_a_lower_one_still_gets_its_turn(full):
    low, high = full.send(D, priority=1), full.send(E, priority=-1)
    assert not is_held(high)
    keep_talking(full, [B], until=low)
    assert 200 < full.now <= 245


@pytest.mark.parametrize("priority", [0, 5])
def test_no_key_keeps_all_places_while_another_waits(full, priority):
    assert is_held(full.send(D))
    assert not is_held(full.send(E, owner="other", priority=priority))
    assert is_held(full.send("f" * 30, owner="other", priority=priority))


def test_long_prefills_enter_one_by_one_so_that_a_crowd_holds_up_no_resident():
    replica = Replica(letters=1000, batch_letters=8)
    replica.run(A)
    replica.start(B)
    crowd = [replica.send(history) for history in (C, D, E)]
    assert list(map(is_held, crowd)) == [False, True, True]
    assert not is_held(replica.send(A + "x"))
    replica.first_token(crowd[0])
    assert list(map(is_held, crowd)) == [False, False, True]


def test_prompts_that_are_never_continued_keep_no_place():
    replica = Replica(letters=10_000)
    for number in range(40):
        replica.run(chr(1000 + number) * 30)
    before = replica.demand().resident
    replica.run(A)
    assert replica.demand().resident == before < 30


def test_the_room_follows_what_the_engine_says_it_had_cached():
    replica = Replica()
    replica.run(A)
    turn = replica.send(A)
    assert replica.first_token(turn, cached=10 * LETTER) == 20 * LETTER
    replica.end(turn)
    assert replica.demand().capacity == int(0.96 * 90 * LETTER)
    for _ in range(200):
        replica.run(A)
    assert replica.demand().capacity == pytest.approx(96 * LETTER, abs=1)


def test_nothing_is_held_for_an_engine_that_never_hits():
    replica = Replica()
    for _ in range(30):
        replica.first_token(turn := replica.send(A), cached=0)
        replica.end(turn)
    assert not any(is_held(replica.send(history)) for history in (A, B, C, D, E))


def test_the_host_tier_counts_for_as_long_as_its_link_keeps_up():
    replica = Replica(host_letters=400)
    for history in (A, B, C, D, E):
        replica.start(history)
    room = replica.scheduler.room
    for second in range(0, 100, 10):
        room.add_reloads(second / 2, second, 10, 150 * LETTER)
    assert room.tokens == 400 * LETTER
    for second in range(100, 200, 10):
        room.add_reloads(second, second, 10, 150 * LETTER)
    assert room.tokens == 100 * LETTER


def test_a_conversation_stays_on_its_rank_and_a_new_one_goes_where_there_is_room():
    ranks = [Replica(), Replica()]
    schedulers = [rank.scheduler for rank in ranks]
    for history in (A, B):
        ranks[1].run("s" * 5 + history)
    assert choose_rank(schedulers, turn_of("s" * 5 + A + "x")) == 1
    assert choose_rank(schedulers, turn_of("s" * 5 + C)) == 0
