"""Which replica is chosen, without Ray."""

import itertools
import random
from collections import Counter

import pytest

from deployments.contracts.prompt import Affinity
from deployments.routing import choosers
from deployments.routing.block_hashes import BLOCK, hash_blocks, sparse
from deployments.routing.choosers import PrefixChooser, RecentPrefixes, by_key

IDLE = dict.fromkeys("abcd", 0)
SYSTEM = list(range(1000))


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


def history(user, turns, system=SYSTEM):
    return system + [user * 10_000 + place for place in range(turns * 200)]


def turn(user, turns, system=SYSTEM, **fields):
    return Affinity(hash_blocks(history(user, turns, system), 0).tobytes(), **fields)


def living(chooser, **recent):
    chooser.learn({replica: recent[replica].published() if replica in recent else {} for replica in IDLE})
    return chooser


def test_hashes_are_equal_exactly_as_far_as_the_tokens_are():
    tokens = list(range(10 * BLOCK + 5))
    block_hashes = hash_blocks(tokens, 0)
    assert len(set(block_hashes)) == 10
    assert hash_blocks(tokens[: 4 * BLOCK], 0) == block_hashes[:4]
    tokens[4 * BLOCK] = 7
    assert [a == b for a, b in zip(hash_blocks(tokens, 0), block_hashes, strict=True)] == [True] * 4 + [False] * 6
    assert not set(hash_blocks(tokens, 1)) & set(block_hashes)


def test_few_hashes_are_kept_and_most_near_the_end():
    assert sparse(list(range(1, 101))) == [37, 69, 85, 93, 97, 99, 100]
    assert sparse([]) == []


@pytest.mark.parametrize("system", [SYSTEM, []], ids=["shared system prompt", "none"])
def test_conversations_are_spread_and_then_stay(system):
    chooser = living(PrefixChooser())
    homes = {user: chooser.choose(IDLE, turn(user, 1, system)) for user in range(1, 65)}
    assert max(Counter(homes.values()).values()) <= 1.3 * 16
    for turns in range(2, 8):
        queues = {replica: random.randrange(6) for replica in IDLE}
        assert {user: chooser.choose(queues, turn(user, turns, system)) for user in homes} == homes


def test_a_dozen_conversations_leave_no_replica_idle():
    chooser = living(PrefixChooser())
    assert {chooser.choose(IDLE, turn(user, 1)) for user in range(1, 13)} == set(IDLE)


def test_each_wave_of_conversations_is_spread_whatever_the_queues_happen_to_be():
    chooser = living(PrefixChooser())
    for wave in range(1, 6):
        queues, system = {replica: random.randrange(9) for replica in IDLE}, [wave] * 1000
        homes = Counter(chooser.choose(queues, turn(user, 1, system)) for user in range(1, 65))
        assert max(homes.values()) <= 1.4 * 16


def test_a_history_whose_end_was_rewritten_stays():
    """As when a template drops the reasoning of the turns before."""
    chooser = living(PrefixChooser())
    home = chooser.choose(IDLE, turn(1, 20))
    rewritten = Affinity(hash_blocks(history(1, 17) + [5] * 900, 0).tobytes())
    assert chooser.choose(IDLE | {home: 5}, rewritten) == home


def test_a_conversation_leaves_an_overloaded_replica_for_good():
    chooser = living(PrefixChooser())
    home = chooser.choose(IDLE, turn(1, 1))
    assert chooser.choose(dict.fromkeys(IDLE, 100) | {home: 150}, turn(1, 2)) == home
    assert (moved := chooser.choose(IDLE | {home: 20}, turn(1, 3))) != home
    assert chooser.choose(IDLE | {moved: 2}, turn(1, 4)) == moved


def test_a_hint_leads_a_prompt_that_shares_no_tokens():
    chooser = living(PrefixChooser())
    home = chooser.choose(IDLE, turn(1, 1, [], hint=77))
    assert chooser.choose(IDLE | {home: 3}, turn(2, 1, [], hint=77)) == home
    assert chooser.choose(IDLE | {home: 3}, turn(3, 1, [], hint=78)) != home


def test_one_hint_for_everything_does_not_fill_one_replica():
    chooser = living(PrefixChooser())
    homes = {user: chooser.choose(IDLE, turn(user, 1, hint=77)) for user in range(1, 101)}
    assert max(Counter(homes.values()).values()) < 45
    assert {user: chooser.choose(IDLE, turn(user, 2, hint=77)) for user in homes} == homes


def test_a_retry_avoids_the_holder_unless_it_is_alone():
    chooser = living(PrefixChooser())
    home = chooser.choose(IDLE, turn(1, 1))
    assert chooser.choose(dict.fromkeys(IDLE, 5) | {home: 0}, turn(1, 1, is_retry=True)) != home
    assert chooser.choose({home: 0}, turn(1, 1, is_retry=True)) == home


@pytest.mark.parametrize("packed", [b"", b"7" * 8], ids=["no prefix", "a prefix that all hold"])
def test_retries_do_not_keep_to_a_dead_engines_empty_queue(packed):
    chooser = living(PrefixChooser())
    for replica in "ab":
        chooser.choose({replica: 0}, Affinity(packed))
    assert "b" in {chooser.choose({"a": 0, "b": 30}, Affinity(packed, is_retry=True)) for _ in range(10)}


def test_a_holder_that_is_gone_is_not_chosen():
    chooser = living(PrefixChooser())
    chooser.choose({"gone": 0}, turn(1, 1))
    assert chooser.choose(IDLE, turn(1, 2)) in IDLE


def test_a_caller_learns_what_other_callers_sent():
    recent = {replica: RecentPrefixes() for replica in IDLE}
    homes = dict(zip(range(1, 21), itertools.cycle("dab")))
    chooser = PrefixChooser()
    for user, home in homes.items():
        recent[home].add(turn(user, 1))
        if user % 5 == 0:
            living(chooser, **recent)
    assert {user: chooser.choose(IDLE, turn(user, 2)) for user in homes} == homes


def test_the_oldest_prefixes_are_forgotten(monkeypatch):
    monkeypatch.setattr(choosers, "MAX_HASHES", 30)
    chooser = living(PrefixChooser())
    for user in range(1, 41):
        chooser.choose({"a": 0}, turn(user, 1, []))
    assert chooser.choose(IDLE | {"a": 3}, turn(40, 2, [])) == "a"
    assert chooser.choose(IDLE | {"a": 3}, turn(1, 2, [])) != "a"


def test_a_key_moves_only_when_its_replica_goes_or_is_overloaded():
    homes = {key: by_key(IDLE, key) for key in range(400)}
    assert min(Counter(homes.values()).values()) > 70
    for queues in (dict.fromkeys("abc", 0), IDLE | {"d": 20}):
        moved = {key for key, home in homes.items() if by_key(queues, key) != home}
        assert moved == {key for key, home in homes.items() if home == "d"}


def test_without_a_key_the_queue_decides():
    assert by_key({"a": 2, "b": 1, "c": 2}, None) == "b"
