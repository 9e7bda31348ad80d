"""What the image processors share. Their fields are named as in a model's processor files."""

from typing import Annotated, Any

import numpy as np
import zstandard
from msgspec import Meta, Struct
from numpy.typing import NDArray
from PIL import Image

Positive = Annotated[int, Meta(gt=0)]
Grid = tuple[int, int]
Values = NDArray[np.uint8]
Inputs = dict[str, NDArray[Any]]

LOW_DETAIL_SIDE = 512


class ImageProcessor(Struct, frozen=True, kw_only=True):
    """Preprocess resizes a picture and arranges its bytes as the model takes them. They stay bytes until Generate."""

    image_token: str
    """What the template writes for an image, and what the image's embeddings then replace."""
    resample: Image.Resampling = Image.Resampling.BICUBIC
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[float, float, float] = (0.5, 0.5, 0.5)

    def arrange(self, image: Image.Image, is_low_detail: bool) -> tuple[Values, Grid]:
        """The values of an RGB image, in the order of `shape`. With low detail, it has been made small already."""
        raise NotImplementedError

    def shape(self, grid: Grid) -> tuple[int, int, int]:
        """The values as rows, the three channels, and the run of values that a row has of each channel."""
        raise NotImplementedError

    def tokens(self, grid: Grid) -> str:
        """What stands in the prompt in place of `image_token`."""
        raise NotImplementedError

    def inputs(self, values: NDArray[Any], grid: Grid) -> Inputs:
        """The arguments of Transformers' model for this one image."""
        raise NotImplementedError

    def compressed(self, image: Image.Image, is_low_detail: bool) -> tuple[bytes, Grid]:
        """A screenshot shrinks to a small part of its size, in less time than three stages would take to pass it on."""
        if is_low_detail:
            image.thumbnail((LOW_DETAIL_SIDE, LOW_DETAIL_SIDE), self.resample)
        values, grid = self.arrange(image, is_low_detail)
        return zstandard.compress(np.ascontiguousarray(values).data, level=1), grid

    def model_inputs(self, pixels: bytes, grid: Grid, *, normalize: bool = True) -> Inputs:
        """Without `normalize` the values stay bytes, for an engine that scales them on the GPU."""
        values = np.empty(self.shape(grid), np.uint8)
        zstandard.ZstdDecompressor().stream_reader(pixels).readinto(values.data.cast("B"))
        return self.inputs(self._normalized(values) if normalize else values, grid)

    def _normalized(self, values: Values) -> NDArray[np.float32]:
        """Each step has the precision that it has in Transformers, so the results are the same to the last bit."""
        levels = (np.arange(256) * (self.rescale_factor if self.do_rescale else 1)).astype(np.float32)
        result = np.empty(values.shape, np.float32)
        for channel, (mean, std) in enumerate(zip(self.image_mean, self.image_std, strict=True)):
            table = (levels - np.float32(mean)) / np.float32(std) if self.do_normalize else levels
            result[:, channel] = table[values[:, channel]]
        return result

    def _resized(self, image: Image.Image, height: int, width: int) -> Image.Image:
        return image.resize((width, height), self.resample)


def planes(image: Image.Image) -> Values:
    """The values by channel, row and column."""
    return np.stack([np.asarray(band) for band in image.split()])


def patches(values: Values, size: int) -> Values:
    """Cuts `planes` into squares. The result's axes are a square's row and column, and then those of `planes`."""
    channels, height, width = values.shape
    return values.reshape(channels, height // size, size, width // size, size).transpose(1, 3, 0, 2, 4)
