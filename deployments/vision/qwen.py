"""Qwen2-VL to Qwen3.5: the picture keeps about its own size, and each square of 2 by 2 patches is a token."""

import math
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from PIL import Image

from deployments.contracts.media import Unreadable
from deployments.vision.base import Grid, ImageProcessor, Inputs, Positive, Values, patches, planes

MAX_ASPECT_RATIO = 200


class _Area(Struct, frozen=True):
    """Despite their names, both are numbers of pixels."""

    shortest_edge: Positive = 56 * 56
    longest_edge: Positive = 28 * 28 * 1280


class Processor(ImageProcessor, frozen=True, kw_only=True):
    image_token: str = "<|image_pad|>"
    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[float, float, float] = (0.26862954, 0.26130258, 0.27577711)
    size: _Area = _Area()
    min_pixels: Positive | None = None
    max_pixels: Positive | None = None
    patch_size: Positive = 14
    temporal_patch_size: Positive = 2
    merge_size: Positive = 2

    def arrange(self, image: Image.Image, is_low_detail: bool) -> tuple[Values, Grid]:
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise Unreadable(f"has one side more than {MAX_ASPECT_RATIO} times as long as the other")
        merge, patch = self.merge_size, self.patch_size
        rows, columns = grid = self._grid(image.height, image.width)
        squares = patches(planes(self._resized(image, rows * merge * patch, columns * merge * patch)), patch)
        by_token = squares.reshape(rows, merge, columns, merge, 3, patch, patch).swapaxes(1, 2)
        # The model takes a picture for a video of equal frames.
        return by_token.reshape(-1, 1, patch * patch).repeat(self.temporal_patch_size, axis=1), grid

    def _grid(self, height: int, width: int) -> Grid:
        side = self.patch_size * self.merge_size
        least, most = self.min_pixels or self.size.shortest_edge, self.max_pixels or self.size.longest_edge
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > most:
            excess = math.sqrt(height * width / most)
            return max(1, int(height / excess / side)), max(1, int(width / excess / side))
        if rows * columns * side**2 < least:
            growth = math.sqrt(least / (height * width))
            return math.ceil(height * growth / side), math.ceil(width * growth / side)
        return rows, columns

    def shape(self, grid: Grid) -> tuple[int, int, int]:
        return math.prod(grid) * self.merge_size**2, 3, self.temporal_patch_size * self.patch_size**2

    def tokens(self, grid: Grid) -> str:
        return self.image_token * math.prod(grid)

    def inputs(self, values: NDArray[Any], grid: Grid) -> Inputs:
        in_patches = [1, *(count * self.merge_size for count in grid)]
        return {"pixel_values": values.reshape(len(values), -1), "image_grid_thw": np.array([in_patches])}
