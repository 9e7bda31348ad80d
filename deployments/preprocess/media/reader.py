"""Turns each image or PDF into text and pixels, once. From then on, its key is enough."""

import base64
import re
import threading
from array import array
from hashlib import sha256
from itertools import chain
from typing import NamedTuple
from urllib.parse import unquote

from msgspec.structs import replace

from deployments.contracts.errors import MissingMedia
from deployments.contracts.media import MAX_FILE_BYTES, Media, PromptImage, Unreadable
from deployments.model.loading import Model
from deployments.preprocess.media.pdf import is_pdf, read_pdf
from deployments.runtime.deadline import check_time_for
from deployments.runtime.memory import Cache, size_of
from deployments.vision import load_processor

_AT_ONCE = threading.Semaphore(2)
"""The largest picture takes most of a gigabyte while it is decoded."""
_DECODING_S = 1
"""More than a call has on the event loop, so one that needs decoding starts again in a thread."""
_TO_STANDARD = str.maketrans("-_", "+/")


class Contents(NamedTuple):
    parts: tuple[str | PromptImage, ...] = ()
    problem: str | None = None


def _file_of(source: str) -> bytes:
    """Takes base64 in either alphabet, with or without line breaks and padding."""
    text = unquote(source.partition(",")[2]) if source.lstrip()[:5].lower() == "data:" else source
    try:
        if ":" in text:
            raise ValueError
        data = base64.b64decode(text.translate(_TO_STANDARD) + "==")
    except ValueError:
        raise Unreadable("is not base64, a data URL or an http(s) URL") from None
    if len(data) > MAX_FILE_BYTES:
        raise Unreadable(f"is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    return data


class MediaReader:
    def __init__(self, model: Model) -> None:
        self.processor = load_processor(model)
        self._tokenizer = model.tokenizer
        self._contents: Cache[tuple[str, bool], Contents] = Cache("media")
        self._pixels: Cache[str, bytes] = Cache("pixels")
        self._unsent: Cache[str, bool] = Cache("unsent_pixels")
        self._tokens: Cache[tuple[int, int], array[int]] = Cache("image_tokens")

    def read(self, media: list[Media]) -> list[Contents]:
        """Raises `MissingMedia` for all that are unknown and have no source, before any work is done."""
        known = {key: self._contents.get(key) for key in {(each.key, each.is_low_detail) for each in media}}
        sources = _sources([each for each in media if known[each.key, each.is_low_detail] is None], media)
        results = []
        for each in media:
            if (contents := known[key := (each.key, each.is_low_detail)]) is None:
                contents = known[key] = self._decoded(each, sources[each.key], {})
            results.append(contents)
        return results

    def unsent_pixels(self, images: list[PromptImage]) -> dict[str, bytes]:
        """The pixels that no prompt has carried yet, and that therefore no Generate replica has from here."""
        unsent = {}
        for image in images:
            if self._unsent.get(image.key) and (pixels := self._pixels.get(image.key)):
                self._unsent.discard(image.key)
                unsent[image.key] = pixels
        return unsent

    def pixels(self, images: list[PromptImage]) -> dict[str, bytes]:
        found = {image.key: pixels for image in images if (pixels := self._pixels.get(image.key))}
        sources = _sources([image.media for image in images if image.key not in found], [i.media for i in images])
        for image in images:
            if image.key not in found:
                self._decoded(image.media, sources[image.media.key], found)
            self._unsent.discard(image.key)
        return {image.key: found[image.key] for image in images if image.key in found}

    def token_ids(self, grid: tuple[int, int]) -> "array[int]":
        if (token_ids := self._tokens.get(grid)) is None:
            assert self.processor
            # Piece by piece, because Kimi's tokenizer cuts a long run of text wherever it falls, even inside a token.
            pieces = re.split(f"({re.escape(self.processor.image_token)})", self.processor.tokens(grid))
            encoded = {piece: self._tokenizer.encode(piece) for piece in set(pieces)}
            self._tokens.put(grid, token_ids := array("i", chain.from_iterable(map(encoded.__getitem__, pieces))))
        return token_ids

    def _decoded(self, media: Media, source: str, pixels: dict[str, bytes]) -> Contents:
        """Also adds the pixels to `pixels`, since the cache may not hold them all."""
        check_time_for(_DECODING_S)
        media = replace(media, source=None, param=None, index=0)
        try:
            with _AT_ONCE:
                contents = Contents(tuple(self._parts(media, _file_of(source), pixels)))
        except Unreadable as error:
            contents = Contents(problem=str(error))
        self._contents.put((media.key, media.is_low_detail), contents, size_of(contents))
        return contents

    def _parts(self, media: Media, data: bytes, pixels: dict[str, bytes]) -> list[str | PromptImage]:
        if not is_pdf(data):
            if self.processor is None:
                raise Unreadable("is not a PDF file, and this model reads only text")
            return [self._image(media, 0, data, pixels)]
        pages = read_pdf(data, with_pictures=self.processor is not None)
        parts: list[str | PromptImage] = []
        for number, (text, picture) in enumerate(pages, start=1):
            parts.append(f"[Page {number} of {len(pages)}]\n{text or '[It has no text that can be copied.]'}")
            if picture:
                check_time_for(_DECODING_S)
                parts.append(self._image(media, number, picture, pixels))
        return parts

    def _image(self, media: Media, page: int, file: bytes, pixels: dict[str, bytes]) -> PromptImage:
        from deployments.vision.decoding import decode  # Only a vision model needs Pillow.

        assert self.processor
        compressed, grid = self.processor.compressed(decode(file), media.is_low_detail)
        key = sha256(repr((media.key, media.is_low_detail, page, grid)).encode()).hexdigest()
        pixels[key] = compressed
        self._pixels.put(key, compressed)
        self._unsent.put(key, True)
        return PromptImage(key, media, grid, len(self.token_ids(grid)))


def _sources(needed: list[Media], given: list[Media]) -> dict[str, str]:
    """A file that occurs several times comes with its source only once."""
    sources = {each.key: each.source for each in given if each.source is not None}
    if missing := [each.key for each in needed if each.key not in sources]:
        raise MissingMedia.of(missing)
    return sources
