"""SmolVLM and Idefics3: the picture is scaled to a fixed length and cut into tiles. A last tile shows all of it."""

import math
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from PIL import Image

from deployments.vision.base import Grid, ImageProcessor, Inputs, Positive, Values, patches, planes

_AROUND = "<fake_token_around_image>"


class _Size(Struct, frozen=True):
    longest_edge: Positive


class Processor(ImageProcessor, frozen=True, kw_only=True):
    """The grid of a picture that is shown only as a whole is 0 by 0."""

    image_token: str = "<image>"
    resample: Image.Resampling = Image.Resampling.LANCZOS
    size: _Size = _Size(4 * 364)
    max_image_size: _Size = _Size(364)
    do_image_splitting: bool = True
    image_seq_len: Positive = 169

    def arrange(self, image: Image.Image, is_low_detail: bool) -> tuple[Values, Grid]:
        tile = self.max_image_size.longest_edge
        if not is_low_detail:
            image = self._scaled(image, self.size.longest_edge, 2)
        if not is_low_detail and self.do_image_splitting:
            image = self._scaled(image, math.ceil(max(image.size) / tile) * tile, tile)
        whole = planes(self._resized(image, tile, tile))[None]
        if is_low_detail or not self.do_image_splitting or image.size == (tile, tile):
            return whole, (0, 0)
        tiles = patches(planes(image), tile).reshape(-1, 3, tile, tile)
        return np.concatenate([tiles, whole]), (image.height // tile, image.width // tile)

    def _scaled(self, image: Image.Image, longer: int, step: int) -> Image.Image:
        """The shorter side keeps its proportion, and is then rounded up to a multiple of `step`."""
        ratio = image.width / image.height
        shorter = max(1, math.ceil(int(longer / ratio if ratio >= 1 else longer * ratio) / step) * step)
        return self._resized(image, shorter, longer) if ratio >= 1 else self._resized(image, longer, shorter)

    def shape(self, grid: Grid) -> tuple[int, int, int]:
        return math.prod(grid) + 1, 3, self.max_image_size.longest_edge**2

    def tokens(self, grid: Grid) -> str:
        tile = self.image_token * self.image_seq_len
        rows = [
            "".join(f"{_AROUND}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(grid[1])) + "\n"
            for row in range(grid[0])
        ]
        return "\n".join([*(["".join(rows)] if rows else []), f"{_AROUND}<global-img>{tile}{_AROUND}"])

    def inputs(self, values: NDArray[Any], grid: Grid) -> Inputs:
        side = self.max_image_size.longest_edge
        return {
            "pixel_values": values.reshape(1, -1, 3, side, side),
            "pixel_attention_mask": np.ones((1, len(values), side, side), np.int64),
        }
