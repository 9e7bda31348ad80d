"""Reads a PDF in a child process, because PDFium is not thread-safe, and a small file can keep it busy without end."""

import subprocess
import sys
from pathlib import Path

from msgspec import msgpack

from deployments.contracts.media import Unreadable

MAX_PAGES = 100
MAX_CHARACTERS = 4_000_000
TIMEOUT_S = 30
PAGE_SIDE = 1280
"""The longer side of a page's picture, in pixels."""

Page = tuple[str, bytes | None]
"""Its text, and its picture as a PNG file."""


def is_pdf(data: bytes) -> bool:
    """Viewers accept some other bytes before the signature. An image's own signature has one that is not ASCII."""
    before, signature, _ = data[:1024].partition(b"%PDF-")
    return bool(signature) and before.removeprefix(b"\xef\xbb\xbf").isascii()


def read_pdf(data: bytes, with_pictures: bool) -> list[Page]:
    limits = map(str, (MAX_PAGES, MAX_CHARACTERS, PAGE_SIDE if with_pictures else 0, TIMEOUT_S))
    command = [sys.executable, "-P", str(Path(__file__).with_name("pdf_child.py")), *limits]
    try:
        output = subprocess.run(command, input=data, capture_output=True, timeout=TIMEOUT_S, check=True).stdout
    except subprocess.TimeoutExpired:
        raise Unreadable(f"takes more than the limit of {TIMEOUT_S} s to read") from None
    except subprocess.CalledProcessError:
        raise Unreadable("is damaged, or takes too much memory to read") from None
    result: list[Page] | str = msgpack.decode(output, type=list[Page] | str)
    if isinstance(result, str):
        raise Unreadable(result)
    return result
