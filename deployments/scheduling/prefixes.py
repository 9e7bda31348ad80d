"""A set of histories that knows how many tokens they take together, with each shared prefix counted once."""

from bisect import bisect_left, insort
from typing import Generic, TypeVar

from deployments.routing.block_hashes import BLOCK

Member = TypeVar("Member")

_HASH_BYTES = 8


def length(hashes: bytes) -> int:
    """The tokens that packed block hashes cover."""
    return len(hashes) // _HASH_BYTES * BLOCK


def common_prefix(one: bytes, other: bytes) -> int:
    """The tokens that two histories share. A block's hash covers all before it, so a binary search finds the end."""
    if one[:_HASH_BYTES] != other[:_HASH_BYTES]:
        return 0
    ones, others = memoryview(one).cast("q"), memoryview(other).cast("q")
    blocks = range(min(len(ones), len(others)))
    return BLOCK * bisect_left(blocks, True, key=lambda block: ones[block] != others[block])


class PrefixSet(Generic[Member]):
    """The histories are kept sorted, which puts those that share the longest prefix next to each other."""

    def __init__(self) -> None:
        self.tokens = 0
        self._sorted: list[tuple[bytes, int, Member]] = []
        self._entries: dict[Member, tuple[bytes, int]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, member: Member) -> bool:
        return member in self._entries

    def put(self, member: Member, hashes: bytes, tokens: int) -> None:
        """Add a member, or replace its history. `tokens` includes what follows the last whole block."""
        self.discard(member)
        self.tokens += tokens - self.shared(hashes)
        self._entries[member] = hashes, tokens
        insort(self._sorted, (hashes, id(member), member))

    def resize(self, member: Member, tokens: int) -> None:
        hashes, before = self._entries[member]
        self._entries[member] = hashes, tokens
        self.tokens += tokens - before

    def discard(self, member: Member) -> None:
        if member in self._entries:
            hashes, tokens = self._entries.pop(member)
            del self._sorted[bisect_left(self._sorted, (hashes, id(member)))]
            self.tokens -= tokens - self.shared(hashes)

    def shared(self, hashes: bytes) -> int:
        """How many leading tokens of a history are in the set."""
        return max((shared for shared, _ in self._around(hashes, 1)), default=0)

    def closest(self, hashes: bytes) -> tuple[int, list[Member]]:
        """The same, and the members that have those tokens. Of many, it gives only a few."""
        around = self._around(hashes, 2)
        most = max((shared for shared, _ in around), default=0)
        return most, [member for shared, member in around if shared == most > 0]

    def _around(self, hashes: bytes, count: int) -> list[tuple[int, Member]]:
        if not hashes:
            return []
        place = bisect_left(self._sorted, (hashes,))
        around = self._sorted[max(place - count, 0) : place + count]
        return [(common_prefix(hashes, entry[0]), entry[2]) for entry in around]
