"""Kimi K2.5: the picture is only ever made smaller, and is then padded with black to whole tokens."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from deployments.vision.base import Grid, ImageProcessor, Inputs, Positive, Values, patches, planes


class Processor(ImageProcessor, frozen=True, kw_only=True):
    """The fields are those of `media_proc_cfg` in Moonshot's file."""

    image_token: str = "<|media_pad|>"
    patch_size: Positive = 14
    merge_kernel_size: Positive = 2
    in_patch_limit: Positive = 16384
    patch_limit_on_one_side: Positive = 512

    def arrange(self, image: Image.Image, is_low_detail: bool) -> tuple[Values, Grid]:
        patch, side = self.patch_size, self.patch_size * self.merge_kernel_size
        count, longest = math.prod(max(1, n // patch) for n in image.size), self.patch_limit_on_one_side * patch
        scale = min(1, math.sqrt(self.in_patch_limit / count), longest / max(image.size))
        width, height = (min(max(1, int(n * scale)), longest) for n in image.size)
        rows, columns = grid = math.ceil(height / side), math.ceil(width / side)
        padded = self._resized(image, height, width).crop((0, 0, columns * side, rows * side))
        return patches(planes(padded), patch), grid

    def shape(self, grid: Grid) -> tuple[int, int, int]:
        return math.prod(grid) * self.merge_kernel_size**2, 3, self.patch_size**2

    def tokens(self, grid: Grid) -> str:
        return self.image_token * math.prod(grid)

    def inputs(self, values: NDArray[Any], grid: Grid) -> Inputs:
        return {
            "pixel_values": values.reshape(-1, 3, self.patch_size, self.patch_size),
            "image_grid_thw": np.array([[1, *(count * self.merge_kernel_size for count in grid)]]),
        }
