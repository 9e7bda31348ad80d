"""Faster linear layers for the few rows that decoding has."""

import platform
from functools import partial

import torch


def _linear(layer: torch.nn.Linear, rows: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise(rows, layer.weight, layer.bias, "none", [], "")
    return result


def use_onednn(model: torch.nn.Module) -> None:
    """In float32 torch takes MKL's kernels, which on AMD cores need about twice as long as oneDNN's."""
    if torch.backends.mkldnn.is_available() and platform.machine() == "x86_64":
        for layer in model.modules():
            if type(layer) is torch.nn.Linear and layer.weight.dtype == torch.float32:
                layer.forward = partial(_linear, layer)  # type: ignore[method-assign]
