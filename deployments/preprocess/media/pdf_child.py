"""The process that `pdf.py` starts. It reads a PDF from its input, and writes its pages or what is wrong with it."""

import resource
import sys
from contextlib import suppress
from io import BytesIO

import pypdfium2
from msgspec import msgpack

MAX_MEMORY_BYTES = 2**31


def _picture(page: pypdfium2.PdfPage, side: int) -> bytes:
    file = BytesIO()
    page.render(scale=side / max(page.get_size())).to_pil().save(file, "PNG", compress_level=1)
    return file.getvalue()


def _pages(data: bytes, max_pages: int, max_characters: int, side: int) -> list[tuple[str, bytes | None]] | str:
    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        return "needs a password" if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD else "is damaged or cut off"
    if len(document) > max_pages:
        return f"has more than the limit of {max_pages} pages"
    document.init_forms()  # Or what was typed into a form would not be drawn.
    pages, characters = [], 0
    for page in document:
        text = page.get_textpage().get_text_bounded().replace("\r\n", "\n").strip()
        if (characters := characters + len(text)) > max_characters:
            return f"has more than the limit of {max_characters:,} characters"
        pages.append((text, _picture(page, side) if side else None))
        page.close()
    return pages


if __name__ == "__main__":
    *limits, timeout_s = map(int, sys.argv[1:])
    with suppress(ValueError):  # macOS does not limit memory.
        resource.setrlimit(resource.RLIMIT_CPU, (timeout_s + 1, timeout_s + 1))  # In case the parent is killed.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    sys.stdout.buffer.write(msgpack.encode(_pages(sys.stdin.buffer.read(), *limits)))
