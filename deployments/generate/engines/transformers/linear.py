"""Speeds up linear layers on a CPU for the small batches of decoding."""

import platform
from functools import partial

import torch


def _linear(layer: torch.nn.Linear, rows: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise(rows, layer.weight, layer.bias, "none", [], "")
    return result


def use_onednn(model: torch.nn.Module) -> None:
    """Run float32 linear layers on oneDNN. Torch's default, MKL, takes about twice as long on AMD cores."""
    if torch.backends.mkldnn.is_available() and platform.machine() == "x86_64":
        for layer in model.modules():
            if type(layer) is torch.nn.Linear and layer.weight.dtype == torch.float32:
                layer.forward = partial(_linear, layer)  # type: ignore[method-assign]
