"""Image files as people really save them."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from deployments.contracts.media import Unreadable
from deployments.vision.decoding import decode
from tests.support.vision import picture, saved

ORIGINAL = picture(size=(64, 48))


def turned(kind):
    (exif := Image.Exif())[0x0112] = 6
    return saved(ORIGINAL.rotate(90, expand=True), kind, exif=exif, quality=95)


def distance(image, expected):
    assert (image.mode, image.size) == ("RGB", expected.size)
    return np.abs(np.asarray(image, int) - np.asarray(expected.convert("RGB"), int)).mean()


@pytest.mark.parametrize(
    "file",
    [
        *(saved(ORIGINAL, kind, quality=95) for kind in ("PNG", "JPEG", "WEBP", "GIF")),
        *map(turned, ("JPEG", "PNG", "WEBP")),
        saved(ORIGINAL, "JPEG", progressive=True, quality=95),
        saved(ORIGINAL.convert("CMYK"), "JPEG", quality=95),
        saved(ORIGINAL, "GIF", save_all=True, append_images=[picture(1, (64, 48))]),
        saved(ORIGINAL, "JPEG", quality=95, exif=b"Exif\0\0broken"),
    ],
    ids=lambda _: "",
)
def test_a_file_decodes_to_what_a_viewer_shows(file):
    assert distance(decode(file), ORIGINAL) < 8 < distance(picture(1, (64, 48)), ORIGINAL)


def test_sixteen_bits_are_scaled_and_not_clipped():
    gray = ORIGINAL.convert("L")
    assert distance(decode(saved(Image.fromarray(np.asarray(gray).astype(np.uint16) * 257))), gray) == 0


@pytest.mark.parametrize(
    "file",
    [
        saved(Image.new("RGBA", (2, 2), (0, 0, 0, 0))),
        saved(Image.new("LA", (2, 2), (0, 0))),
        saved(Image.new("P", (2, 2)), "GIF", transparency=0),
        saved(Image.new("RGB", (2, 2)), transparency=(0, 0, 0)),
    ],
    ids=["RGBA", "LA", "a palette", "a colour key"],
)
def test_what_is_transparent_becomes_white(file):
    assert decode(file).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("size", [(9000, 9000), (60_000, 60_000), (70_000, 1)])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bomb_is_refused_by_its_header(size, monkeypatch):
    file = saved(ORIGINAL)
    header = b"IHDR" + struct.pack(">II", *size) + file[24:29]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("It was decoded."))
    with pytest.raises(Unreadable, match="limit of 64,000,000 pixels"):
        decode(file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:])


@pytest.mark.parametrize(
    ("file", "problem"),
    [
        (saved(ORIGINAL)[:900], "cut off"),
        (saved(ORIGINAL, "JPEG")[:800], "cut off"),
        (saved(ORIGINAL, "TIFF"), "not a PNG"),
        (b"<svg/>", "not a PNG"),
        (saved(ORIGINAL, "JPEG") + b"\xff\xda" * 1000, "JPEG scans"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_file_is_named_for_what_it_is(file, problem):
    with pytest.raises(Unreadable, match=problem):
        decode(file)
