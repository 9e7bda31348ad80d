"""Token ids as bytes, so that a stage can pass a long prompt on without making a Python object for each id."""

from array import array
from collections.abc import Iterable

ID_BYTES = 4
"""Each id is a 32-bit integer. Ray runs only on little-endian machines, so all replicas agree on the byte order."""
_AT_ONCE = 2**18


def pack_ids(token_ids: Iterable[int]) -> bytes:
    if not isinstance(token_ids, list) or len(token_ids) <= _AT_ONCE:
        return array("i", token_ids).tobytes()
    starts = range(0, len(token_ids), _AT_ONCE)  # Between these, other threads get their turn.
    return b"".join([pack_ids(token_ids[start : start + _AT_ONCE]) for start in starts])


def unpack_ids(packed: bytes) -> list[int]:
    return array("i", packed).tolist()
