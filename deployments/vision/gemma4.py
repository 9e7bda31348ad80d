"""Gemma 4: every picture is scaled, up or down, to fill the same budget of tokens."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from deployments.vision.base import Grid, ImageProcessor, Inputs, Positive, Values, patches

_LOW_DETAIL_TOKENS = 70
"""The smallest budget that the model was trained with."""


class Processor(ImageProcessor, frozen=True, kw_only=True):
    image_token: str = "<|image|>"
    boi_token: str = "<|image>"
    eoi_token: str = "<image|>"
    do_normalize: bool = False
    patch_size: Positive = 16
    pooling_kernel_size: Positive = 3
    max_soft_tokens: Positive = 280

    def arrange(self, image: Image.Image, is_low_detail: bool) -> tuple[Values, Grid]:
        side = self.patch_size * self.pooling_kernel_size
        budget = min(self.max_soft_tokens, _LOW_DETAIL_TOKENS) if is_low_detail else self.max_soft_tokens
        scale = math.sqrt(budget * side**2 / (image.height * image.width))
        rows, columns = int(scale * image.height / side), int(scale * image.width / side)
        if not rows or not columns:
            longer = min(max(image.size) // min(image.size), budget)
            rows, columns = (longer, 1) if rows else (1, longer)
        resized = np.asarray(self._resized(image, rows * side, columns * side))
        return np.moveaxis(patches(np.moveaxis(resized, -1, 0), self.patch_size), 2, -1), (rows, columns)

    def shape(self, grid: Grid) -> tuple[int, int, int]:
        return math.prod(grid) * (self.patch_size * self.pooling_kernel_size) ** 2, 3, 1

    def tokens(self, grid: Grid) -> str:
        return self.boi_token + self.image_token * math.prod(grid) + self.eoi_token

    def inputs(self, values: NDArray[Any], grid: Grid) -> Inputs:
        """The patches are padded to the whole budget. A patch of padding has the position -1."""
        places = np.indices([count * self.pooling_kernel_size for count in grid])[::-1].reshape(2, -1).T
        padding = (0, self.max_soft_tokens * self.pooling_kernel_size**2 - len(places)), (0, 0)
        return {
            "pixel_values": np.pad(values.reshape(len(places), -1), padding)[None],
            "image_position_ids": np.pad(places, padding, constant_values=-1)[None],
        }
