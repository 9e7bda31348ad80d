"""Hashes of a prompt's prefixes, so that routing can compare prompts without their tokens."""

from array import array
from collections.abc import Sequence
from zlib import crc32

BLOCK = 32
"""Tokens in a block. A turn of a conversation is seldom shorter."""


def hash_text(*texts: str | None) -> int:
    return crc32("\0".join(text or "" for text in texts).encode())


def hash_blocks(token_ids: "list[int] | array[int]", seed: int, known: Sequence[int] = ()) -> "array[int]":
    """Hash the prefix up to each whole block. A hash holds its position, so only equally long prefixes can collide.

    If the hashes of the first blocks are `known`, only the others are returned.
    """
    data = memoryview(token_ids if isinstance(token_ids, array) else array("i", token_ids))
    seed = known[-1] & 0xFFFFFFFF if known else seed
    block_hashes = array("q")
    for place in range(len(known) + 1, len(data) // BLOCK + 1):
        seed = crc32(data[(place - 1) * BLOCK : place * BLOCK], seed)
        block_hashes.append(place << 32 | seed)
    return block_hashes


def prefix_length(block_hash: int) -> int:
    """How many tokens a hash covers."""
    return BLOCK * (block_hash >> 32)


def sparse(block_hashes: Sequence[int]) -> list[int]:
    """The hashes worth remembering: the last, which the next turn will repeat, and ever fewer before it.

    A prompt that departs from this one some way before its end is then matched to within as much again.
    """
    return [block_hashes[-(1 << step)] for step in reversed(range(len(block_hashes).bit_length()))]
