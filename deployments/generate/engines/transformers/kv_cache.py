"""The KV cache of one sequence, and the prefix cache through which later sequences reuse it."""

from collections.abc import Sequence

import torch
from cachetools import FIFOCache

_SPARE_POSITIONS = 64
"""The least room that a sequence's tensors have to grow into."""


class KeyValues:
    """For each layer, keys and values of shape (1, heads, capacity, size) with `length` positions filled."""

    def __init__(self) -> None:
        self.length = 0
        self._layers: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def extend(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Write one layer's new positions after `length`, and return all of that layer's so far."""
        end = self.length + keys.shape[2]
        all_keys, all_values = self._layers.get(layer) or (keys[:, :, :0], values[:, :, :0])
        if all_keys.shape[2] < end:
            capacity = end + max(_SPARE_POSITIONS, end // 4)
            all_keys, all_values = self._grown(all_keys, capacity), self._grown(all_values, capacity)
            self._layers[layer] = all_keys, all_values
        all_keys[:, :, self.length : end] = keys
        all_values[:, :, self.length : end] = values
        return all_keys[:, :, :end], all_values[:, :, :end]

    def prefix(self, length: int) -> "KeyValues":
        """A view of the first positions. It has no spare capacity, so the first write to it copies the tensors."""
        prefix = KeyValues()
        prefix.length = length
        prefix._layers = {layer: (k[:, :, :length], v[:, :, :length]) for layer, (k, v) in self._layers.items()}
        return prefix

    def _grown(self, tensor: torch.Tensor, capacity: int) -> torch.Tensor:
        grown = tensor.new_empty((1, tensor.shape[1], capacity, tensor.shape[3]))
        grown[:, :, : self.length] = tensor[:, :, : self.length]
        return grown


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


class PrefixCache:
    """The most recently ended sequences, up to a number of tokens."""

    def __init__(self, max_tokens: int) -> None:
        self._states: FIFOCache[tuple[str | None, tuple[int, ...]], KeyValues] = FIFOCache(
            max_tokens, lambda state: state.length + _SPARE_POSITIONS
        )

    def find(self, salt: str | None, token_ids: list[int]) -> KeyValues:
        """The state for the longest known start of `token_ids`."""
        matches = [(_common_length(key[1], token_ids), state) for key, state in self._states.items() if key[0] == salt]
        length, state = max(matches, key=lambda match: match[0], default=(0, None))
        return state.prefix(length) if state and length else KeyValues()

    def add(self, salt: str | None, token_ids: list[int], state: KeyValues) -> None:
        """Keep the state, in place of any that covers only a prefix of its tokens."""
        covered = tuple(token_ids[: state.length])
        if not covered or self._states.getsizeof(state) > self._states.maxsize:
            return
        for key in [key for key in self._states if key == (salt, covered[: len(key[1])])]:
            del self._states[key]
        self._states[salt, covered] = state
