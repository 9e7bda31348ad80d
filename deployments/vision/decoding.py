"""Decodes an image file to the upright RGB picture that a viewer would show. Its declared media type is not used."""

from contextlib import suppress
from io import BytesIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from deployments.contracts.media import Unreadable

MAX_PIXELS = 64_000_000
MAX_SIDE = 65_535
MAX_JPEG_SCANS = 1000
"""Each scan of a progressive JPEG takes a pass over the whole picture, and may take only a few bytes of the file."""
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_TOO_LARGE = f"is larger than the limit of {MAX_PIXELS:,} pixels, or of {MAX_SIDE:,} on one side"


def decode(data: bytes) -> Image.Image:
    """Of an animation, only the first frame is read. The limits are checked on the header, before any decoding."""
    try:
        image = Image.open(BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
            raise Unreadable(_TOO_LARGE)
        if image.format in ("JPEG", "MPO") and data.count(b"\xff\xda") > MAX_JPEG_SCANS:
            raise Unreadable(f"has more than the limit of {MAX_JPEG_SCANS:,} JPEG scans")
        image.load()
        with suppress(Exception):  # A damaged EXIF block does not spoil the picture.
            ImageOps.exif_transpose(image, in_place=True)
        return _as_rgb(image)
    except UnidentifiedImageError:
        raise Unreadable("is not a PNG, JPEG, WebP, GIF or PDF file") from None
    except Image.DecompressionBombError:
        raise Unreadable(_TOO_LARGE) from None
    except Unreadable:
        raise
    except Exception:  # Pillow's decoders fail in many ways, and their messages may quote the file.
        raise Unreadable("is damaged or cut off") from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit gray, which turns nearly all of it white.
        levels = np.asarray(image)
        gray = np.where(levels == image.info.get("transparency", -1), 255, levels >> 8)
        image = Image.fromarray(gray.astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
