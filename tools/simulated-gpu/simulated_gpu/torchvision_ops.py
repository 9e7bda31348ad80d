"""Lets PyPI's torchvision be imported beside a torch without CUDA. vLLM starts no vision model without it.

Its compiled operators need CUDA, and its import fails if two of them are not even declared. Image processors use none.
`simulated_gpu.pth` installs this when Python starts, because importing vLLM imports torchvision before any plugin.
"""

import sys

_SCHEMA = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"


class _Finder:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "torchvision._meta_registrations":
            import torch

            for operator in ("nms", "qnms"):
                if not hasattr(torch.ops.torchvision, operator):
                    torch.library.define(f"torchvision::{operator}", _SCHEMA)


def install() -> None:
    sys.meta_path.insert(0, _Finder())
