"""The bytes from which the ids of tool calls are derived."""

import hashlib
from array import array

from deployments.contracts.prompt import Sequence
from deployments.contracts.token_ids import ID_BYTES
from deployments.runtime.memory import Cache

_SPAN_BYTES = 4096 * ID_BYTES
_STATE_BYTES = 300

_states: "Cache[bytes, tuple[int, hashlib._Hash]]" = Cache("call_salts")
"""A count of spans and the hash's state after them, by a SHA-256 of their packed ids, which is 4 times faster."""


def _widened(packed_ids: bytes) -> "array[int]":
    """Packed token ids as the bytes of 64-bit integers. It makes no list of them."""
    narrow = array("i", packed_ids)
    wide = array("i", [0]) * (2 * len(narrow))
    wide[::2] = narrow  # No id is negative, so each upper half stays zero.
    return wide


def _hash_prompt(packed: bytes) -> "hashlib._Hash":
    """Go on from the longest prefix that has been hashed before, which is usually the conversation's last turn."""
    ends, view = range(_SPAN_BYTES, len(packed) + 1, _SPAN_BYTES), memoryview(packed)
    keys, prefix = [], hashlib.sha256()
    for end in ends:
        prefix.update(view[end - _SPAN_BYTES : end])
        keys.append(prefix.digest())
    done, state = (_states.get(*reversed(keys)) if keys else None) or (0, hashlib.sha256())
    state = state.copy()
    for end in ends[done:]:
        state.update(_widened(packed[end - _SPAN_BYTES : end]))
    if done < len(keys):
        _states.put(keys[-1], (len(keys), state.copy()), _STATE_BYTES)
    state.update(_widened(packed[len(keys) * _SPAN_BYTES :]))
    return state


class CallSalt:
    """A SHA-256 of the prompt, the choice's number and the reply so far, all as 64-bit integers.

    A resumed reply must give the same ids, also if an earlier release began it. So this definition cannot change.
    """

    def __init__(self, sequence: Sequence) -> None:
        self._packed_prompt = sequence.packed_prompt
        self._unhashed = array("q", [sequence.choice])
        self._hash: hashlib._Hash | None = None
        self.add = self._unhashed.append
        """Takes the reply's next token. Nothing is hashed until a call needs an id."""

    def digest(self) -> bytes:
        self._hash = self._hash or _hash_prompt(self._packed_prompt)
        self._hash.update(self._unhashed)
        del self._unhashed[:]
        return self._hash.digest()
