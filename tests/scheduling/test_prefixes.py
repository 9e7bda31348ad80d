from array import array

from hypothesis import given
from hypothesis import strategies as st

from deployments.routing.block_hashes import BLOCK, hash_blocks
from deployments.scheduling.prefixes import PrefixSet

HISTORIES = st.lists(st.integers(0, 2), max_size=6).map(tuple)


def packed(blocks):
    return hash_blocks(array("i", [block for block in blocks for _ in range(BLOCK)]), 0).tobytes()


def prefixes(blocks):
    return {blocks[:end] for end in range(1, len(blocks) + 1)}


@given(st.lists(st.tuples(st.integers(0, 5), st.none() | HISTORIES, st.integers(0, 40))), HISTORIES)
def test_each_shared_block_counts_once(changes, other):
    histories, expected = PrefixSet(), {}
    for member, blocks, tail in changes:
        if blocks is None:
            histories.discard(member)
            expected.pop(member, None)
        else:
            histories.put(member, packed(blocks), len(blocks) * BLOCK)
            histories.resize(member, len(blocks) * BLOCK + tail)
            expected[member] = blocks, tail
        distinct = {prefix for blocks, _ in expected.values() for prefix in prefixes(blocks)}
        assert histories.tokens == BLOCK * len(distinct) + sum(tail for _, tail in expected.values())
        assert histories.shared(packed(other)) == BLOCK * len(prefixes(other) & distinct)
