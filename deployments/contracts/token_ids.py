"""Token ids as bytes, so that a stage can pass a long prompt on without making a Python object for each id."""

from array import array
from collections.abc import Iterable

ID_BYTES = 4
"""Each id is a 32-bit integer. Ray runs only on little-endian machines, so all replicas agree on the byte order."""


def pack_ids(token_ids: Iterable[int]) -> bytes:
    return array("i", token_ids).tobytes()


def unpack_ids(packed: bytes) -> list[int]:
    return array("i", packed).tolist()
