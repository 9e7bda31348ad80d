"""Numbers that stand for a prompt's prefixes, so that prompts can be compared without their tokens."""

from array import array
from zlib import crc32

BLOCK = 32
"""Tokens between two marks. A turn of a conversation is seldom shorter."""


def hash_text(*texts: str | None) -> int:
    return crc32("\0".join(text or "" for text in texts).encode())


def hash_blocks(token_ids: list[int], seed: int) -> list[int]:
    """One for each whole block. It holds the block's place too, so a chance match needs two prefixes of one length."""
    data = memoryview(array("i", token_ids))
    block_hashes = []
    for place in range(1, len(data) // BLOCK + 1):
        seed = crc32(data[(place - 1) * BLOCK : place * BLOCK], seed)
        block_hashes.append(place << 32 | seed)
    return block_hashes


def sparse(block_hashes: list[int]) -> list[int]:
    """The marks worth remembering: the last, which the next turn will repeat, and ever fewer before it.

    A prompt that departs from this one some way before its end is then matched to within as much again.
    """
    return [block_hashes[-(1 << step)] for step in reversed(range(len(block_hashes).bit_length()))]
