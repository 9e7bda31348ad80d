"""Routing by the room in the replicas' KV caches, on simulated replicas."""

import itertools
import random
from collections import Counter

import pytest

from deployments.contracts.capacity import Demand
from deployments.contracts.prompt import Affinity
from deployments.routing.block_hashes import BLOCK, hash_blocks
from deployments.routing.choosers import PrefixChooser, RecentPrefixes
from deployments.routing.room import Room

CAPACITY = 100_000
SYSTEM = [0] * 640


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


def history(user, tokens=5000):
    return SYSTEM + [user] * (tokens - len(SYSTEM))


class Fleet:
    """A replica's working set is what it starts with and every block that it is sent. Callers see its reports."""

    def __init__(self, callers=1, **fills):
        self.now = 0
        self.choosers = [PrefixChooser(Room(lambda: self.now)) for _ in range(callers)]
        self.queues, self._taken, self._blocks, self._recent = {}, {}, {}, {}
        self._callers = itertools.cycle(self.choosers)
        self.start(**fills)

    def start(self, **fills):
        for name, fill in fills.items():
            self.queues[name], self._taken[name] = 0, int(fill * CAPACITY)
            self._blocks[name], self._recent[name] = set(), RecentPrefixes()
        self.report()

    def fill(self, name):
        return (self._taken[name] + BLOCK * len(self._blocks[name])) / CAPACITY

    def report(self):
        for chooser in self.choosers:
            chooser.room.update({name: Demand(1, 0, int(self.fill(name) * CAPACITY), CAPACITY) for name in self.queues})
            chooser.learn({name: self._recent[name].published() for name in self.queues})

    def send(self, tokens, only=None, lingering=(), **fields):
        affinity = Affinity(hash_blocks(tokens, 0).tobytes(), **fields)
        chosen = next(self._callers).choose({only: 0} if only else self.queues, affinity, lingering)
        self._blocks[chosen].update(affinity.block_hashes)
        self._recent[chosen].add(affinity)
        return chosen

    def turn(self, users, tokens=5000, **fields):
        """All arrive between two reports."""
        homes = {user: self.send(history(user, tokens), **fields) for user in users}
        self.report()
        return homes

    def spread(self):
        return max(map(self.fill, self.queues)) - min(map(self.fill, self.queues))


@pytest.mark.parametrize(("callers", "between_reports", "spread"), [(1, 30, 0.15), (3, 6, 0.25)])
def test_a_burst_of_new_conversations_levels_the_caches_whatever_the_queues(callers, between_reports, spread):
    fleet = Fleet(callers, a=1.2, b=0.9, c=0.6)
    fleet.queues["c"] = 50
    for first in range(1, 31, between_reports):
        fleet.turn(range(first, first + between_reports))
    assert fleet.spread() < spread


@pytest.mark.parametrize("callers", [1, 3])
def test_conversations_stay_on_full_replicas_however_long_the_queue(callers):
    fleet = Fleet(callers, a=0.9, b=0.9)
    homes = fleet.turn(range(1, 41))
    fleet._taken["a"] += CAPACITY
    fleet.queues["a"] = 200
    for turn in range(1, 6):
        assert fleet.turn(homes, 5000 + 100 * turn) == homes


@pytest.mark.parametrize("fills", [{"a": 0.1, "b": 0.3}, {"a": 0.9, "b": 2}], ids=["plenty of room", "short prompt"])
def test_otherwise_the_queues_decide(fills):
    fleet, tokens = Fleet(**fills), [1] * (5000 if fills["b"] < 1 else 200)
    fleet.send(tokens, only="a")
    fleet.queues["a"] = 20
    assert fleet.send(tokens + [2] * 50) == "b"


def test_the_queues_decide_while_a_replica_reports_no_capacity():
    fleet = Fleet(a=0.6, b=2)
    assert (
        fleet.choosers[0].choose({"a": 20, "b": 20, "old": 0}, Affinity(hash_blocks(history(1), 0).tobytes())) == "old"
    )


@pytest.mark.parametrize("callers", [1, 3])
def test_a_new_replica_takes_conversations_until_it_has_no_clear_room(callers):
    fleet = Fleet(callers, a=0)
    users = fleet.turn(range(1, 51))
    fleet.start(b=0)
    homes = {user: fleet.turn([user], 5100)[user] for user in users}
    assert 0.7 < fleet.fill("b") < 0.8
    for turn in range(2, 8):
        fleet.now += 20
        assert fleet.turn(users, 5000 + 100 * turn) == homes


def test_only_the_overflow_moves_although_its_replica_still_counts_it():
    fleet = Fleet(a=0)
    users = fleet.turn(range(1, 26))
    assert 1.05 < fleet.fill("a") < 1.1
    fleet.start(b=0)
    assert Counter(fleet.turn([user], 5050)[user] for user in users)["b"] in (2, 3)
    fleet.now += 60
    assert fleet.send(history(25, 5100)) == "b"


def test_forks_stay_with_a_long_history_unless_its_replica_is_far_fuller():
    fleet = Fleet(a=0.9, b=0.85)
    fleet.send(parent := history(1, 10_240), only="a")
    assert {fleet.send(parent + [fork] * 500) for fork in range(2, 10)} == {"a"}
    fleet._taken["a"] += CAPACITY
    fleet.report()
    assert fleet.send(parent + [10] * 500) == "b"


def test_a_compacted_history_goes_where_there_is_room_despite_its_hint():
    fleet = Fleet(a=0.9, b=0.6)
    fleet.send(history(1, 20_000), only="a", hint=7)
    assert fleet.send(history(2), hint=7) == "b"


def test_a_lost_replicas_conversations_spread_by_room():
    fleet = Fleet(a=0)
    fleet.turn(range(1, 41))
    fleet.start(b=1.5, c=1)
    assert "a" not in fleet.turn(range(1, 21), is_retry=True).values()
    assert fleet.spread() < 0.6
    del fleet.queues["a"]
    fleet.turn(range(21, 41), 5100)
    assert fleet.spread() < 0.1


def test_a_lingering_replica_gets_only_the_next_turns_of_its_conversations():
    fleet = Fleet(a=0, b=0)
    for user in range(1, 6):
        fleet.send(history(user), only="a")
    del fleet.queues["a"]
    assert fleet.turn(range(1, 11), 5100, lingering=["a"]) == {user: "ab"[user > 5] for user in range(1, 11)}
    assert fleet.send(history(1, 5100), lingering=["a"], is_retry=True) == "b"
    assert fleet.send(history(1, 5200), lingering=["a"]) == "b"
