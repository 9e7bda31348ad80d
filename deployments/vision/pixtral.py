"""Ministral 3 and Mistral Small 3: the picture's longer side has a limit, and a token ends each row of the grid."""

import math
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from PIL import Image

from deployments.vision.base import Grid, ImageProcessor, Inputs, Positive, Values, planes


class _Size(Struct, frozen=True):
    longest_edge: Positive = 1024


class Processor(ImageProcessor, frozen=True, kw_only=True):
    image_token: str = "[IMG]"
    image_break_token: str = "[IMG_BREAK]"
    image_end_token: str = "[IMG_END]"
    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[float, float, float] = (0.26862954, 0.26130258, 0.27577711)
    size: _Size = _Size()
    patch_size: Positive = 16
    spatial_merge_size: Positive = 1

    @property
    def _side(self) -> int:
        return self.patch_size * self.spatial_merge_size

    def arrange(self, image: Image.Image, is_low_detail: bool) -> tuple[Values, Grid]:
        excess = max(1, max(image.size) / self.size.longest_edge)
        columns, rows = (max(1, math.ceil(int(n / excess) / self._side)) for n in image.size)
        return planes(self._resized(image, rows * self._side, columns * self._side)), (rows, columns)

    def shape(self, grid: Grid) -> tuple[int, int, int]:
        return 1, 3, math.prod(grid) * self._side**2

    def tokens(self, grid: Grid) -> str:
        return self.image_break_token.join([self.image_token * grid[1]] * grid[0]) + self.image_end_token

    def inputs(self, values: NDArray[Any], grid: Grid) -> Inputs:
        size = [count * self._side for count in grid]
        return {"pixel_values": values.reshape(1, 3, *size), "image_sizes": np.array([size])}
