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
        return max((shared for shared, _ in self.nearest(hashes, 1)), default=0)

    def nearest(self, hashes: bytes, count: int) -> list[tuple[int, Member]]:
        """Up to twice `count` members and what they share with a history. Those that share most are among them."""
        if not hashes:
            return []
        place = bisect_left(self._sorted, (hashes,))
        around = self._sorted[max(place - count, 0) : place + count]
        return [(common_prefix(hashes, entry[0]), entry[2]) for entry in around]
