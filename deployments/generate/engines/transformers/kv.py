"""Keys and values of one sequence, and their reuse by later ones."""

from dataclasses import dataclass

import torch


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
            capacity = end + max(64, end // 4)
            all_keys, all_values = self._grown(all_keys, capacity), self._grown(all_values, capacity)
            self._layers[layer] = all_keys, all_values
        all_keys[:, :, self.length : end] = keys
        all_values[:, :, self.length : end] = values
        return all_keys[:, :, :end], all_values[:, :, :end]

    def prefix(self, length: int) -> "KeyValues":
        """The first positions. They are shared: having no spare room, they are copied on the first write."""
        prefix = KeyValues()
        prefix.length = length
        prefix._layers = {layer: (k[:, :, :length], v[:, :, :length]) for layer, (k, v) in self._layers.items()}
        return prefix

    def _grown(self, tensor: torch.Tensor, capacity: int) -> torch.Tensor:
        grown = tensor.new_empty((1, tensor.shape[1], capacity, tensor.shape[3]))
        grown[:, :, : self.length] = tensor[:, :, : self.length]
        return grown


@dataclass(eq=False)
class _Entry:
    salt: str | None
    token_ids: list[int]
    state: KeyValues

    @property
    def size(self) -> int:
        return len(self.token_ids) + 64  # With the least spare room that its tensors have.


def _common_length(first: list[int], second: list[int]) -> int:
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


class PrefixCache:
    """The most recently ended sequences, up to a number of tokens."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._entries: list[_Entry] = []

    def find(self, salt: str | None, token_ids: list[int]) -> KeyValues:
        """The state for the longest known start of `token_ids`."""
        matches = [(_common_length(e.token_ids, token_ids), e) for e in self._entries if e.salt == salt]
        length, entry = max(matches, key=lambda match: match[0], default=(0, None))
        return entry.state.prefix(length) if entry and length else KeyValues()

    def add(self, salt: str | None, token_ids: list[int], state: KeyValues) -> None:
        new = _Entry(salt, token_ids[: state.length], state)
        if not new.token_ids or new.size > self._max_tokens:
            return
        self._entries = [e for e in self._entries if e.salt != salt or e.token_ids != new.token_ids[: len(e.token_ids)]]
        self._entries.append(new)
        size = sum(entry.size for entry in self._entries)
        while size > self._max_tokens:
            size -= self._entries.pop(0).size
