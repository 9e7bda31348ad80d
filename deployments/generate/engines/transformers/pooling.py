"""Embeds and ranks on the CPU. Each pass takes the oldest input, and others of nearly its length from any request."""

import pkgutil
from itertools import islice
from typing import Any

import torch
from safetensors.torch import load_file

from deployments.contracts.errors import BatonError, SettingsError
from deployments.contracts.model import ModelSpec
from deployments.contracts.steps import PooledStep, Step
from deployments.generate.engines.transformers.scheduler import ScheduledSequence
from deployments.model.files import module_files, read_object

_LOOK_AHEAD = 2048
_LEAST_FILL = 0.8
"""An input joins a pass only if no row would have more padding than this leaves."""
_FREE_PADDING = 2


def _dense_layers(spec: ModelSpec) -> torch.nn.Sequential:
    assert spec.pooling
    layers = torch.nn.Sequential()
    for name in spec.pooling.dense_layers:
        config = read_object((folder := module_files(spec.source, name)) / "config.json")
        activation = config.get("activation_function") or "torch.nn.Tanh"
        if not activation.startswith("torch.nn.") or not (folder / "model.safetensors").is_file():
            raise SettingsError(f"The layer {name} needs a model.safetensors, and an activation from torch.nn.")
        linear = torch.nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        linear.load_state_dict(
            {k.removeprefix("linear."): v for k, v in load_file(folder / "model.safetensors").items()}
        )
        layers.extend([linear, pkgutil.resolve_name(activation)()])
    return layers


class PoolingScheduler:
    active = 0
    """An input is done within its one pass."""

    def __init__(self, network: Any, spec: ModelSpec, max_sequences: int, max_tokens: int) -> None:
        assert spec.pooling
        self._network = network
        self._pooling = spec.pooling
        self._dense = _dense_layers(spec)
        self._max_sequences = max_sequences
        self._max_tokens = max_tokens
        self._waiting: dict[ScheduledSequence, None] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, seq: ScheduledSequence) -> None:
        self._waiting[seq] = None

    def step(self) -> list[tuple[ScheduledSequence, Step | BatonError]]:
        if not (batch := self._plan()):
            return []
        self.active = len(batch)
        vectors = self._forward(batch).numpy()
        for seq in batch:
            del self._waiting[seq]
        self.active = 0
        return [
            (seq, PooledStep(seq.job.sequence.choice, [], "stop", vector=vector.tobytes()))
            for seq, vector in zip(batch, vectors, strict=True)
        ]

    def _plan(self) -> list[ScheduledSequence]:
        for seq in [seq for seq in islice(self._waiting, _LOOK_AHEAD) if seq.abandoned]:
            del self._waiting[seq]
        if not (near := list(islice(self._waiting, _LOOK_AHEAD))):
            return []
        first = min(near, key=lambda seq: seq.job.decoding.priority)
        batch, shortest, longest = [first], first.pending, first.pending
        for seq in sorted((seq for seq in near if seq is not first), key=lambda seq: abs(seq.pending - first.pending)):
            shortest, longest = min(shortest, seq.pending), max(longest, seq.pending)
            is_full = len(batch) == self._max_sequences or (len(batch) + 1) * longest > self._max_tokens
            if is_full or shortest + _FREE_PADDING < _LEAST_FILL * longest:
                break
            batch.append(seq)
        return batch

    def _forward(self, batch: list[ScheduledSequence]) -> torch.Tensor:
        lengths = torch.tensor([seq.pending for seq in batch])
        places, padding = torch.arange(width := int(lengths.max())), self._network.config.pad_token_id or 0
        mask = places < lengths[:, None]
        inputs = {"input_ids": torch.tensor([seq.token_ids + [padding] * (width - seq.pending) for seq in batch])}
        if any(ranges := [seq.job.sequence.second_text for seq in batch]):
            starts, ends = torch.tensor([each or (0, 0) for each in ranges]).T
            inputs["token_type_ids"] = ((places >= starts[:, None]) & (places < ends[:, None])).long()
        output = self._network(**inputs, attention_mask=mask.long())
        if self._pooling.task == "rank":
            logits: torch.Tensor = output.logits.float()
            return logits
        states = output.last_hidden_state.float()
        if self._pooling.mode == "mean":
            pooled = (states * mask[..., None]).sum(1) / lengths[:, None]
        else:
            pooled = states[range(len(batch)), lengths - 1] if self._pooling.mode == "last" else states[:, 0]
        vectors: torch.Tensor = self._dense(pooled)
        return vectors
