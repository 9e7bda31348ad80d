"""Images and PDFs: as a client gave them, and as they stand in a prompt."""

from array import array
from collections.abc import Iterable
from hashlib import sha256
from typing import Literal

from deployments.contracts.base import Strict
from deployments.contracts.errors import InvalidRequest

MAX_FILE_BYTES = 20 * 2**20
MEDIA = {
    "image": "An image",
    "screenshot": "An image",
    "audio": "A recording",
    "video": "A video",
    "file": "A file",
    "document": "A document",
    "pdf": "A document",
}
NOTICE_END = " was left out here, because this model reads only text.]"
_SIGN = -(2**31)


def media_notice(kind: str) -> str:
    """What a model reads in place of media. `kind`, such as `input_image`, must contain a key of `MEDIA`."""
    what = next(what for medium, what in MEDIA.items() if medium in kind)
    return f"[{what}{NOTICE_END}"


class Unreadable(Exception):
    """A file cannot be shown to the model. The message is worded to follow "it"."""


class Media(Strict, kw_only=True):
    """A part of a message that is not text."""

    kind: Literal["image", "pdf"]
    """What the client calls it. Preprocess goes by the content."""
    key: str
    """The SHA-256 of `source`. Only the server computes one, so no client can name a file that it has not sent."""
    source: str | None = None
    """Base64 or a data URL, and in Ingress also an http(s) URL. It is not sent to a replica that should know `key`."""
    is_low_detail: bool = False
    index: int = 0
    """Its place among the parts of the client's message."""
    param: str | None = None
    """The request field, if the request is to be refused when this cannot be read. Otherwise it becomes a notice."""

    def left_out(self, problem: str) -> str:
        """The notice that the model reads in its place. `problem` is worded to follow "it"."""
        if self.param:
            raise InvalidRequest(f"`{self.param}` cannot be used: it {problem}.", self.param)
        return f"[{MEDIA[self.kind]} was left out here, because it {problem}.]"


Part = str | Media


def new_media(kind: Literal["image", "pdf"], source: str, is_low_detail: bool = False, index: int = 0) -> Media:
    key = sha256(source.encode()).hexdigest()
    return Media(kind=kind, key=key, source=source, is_low_detail=is_low_detail, index=index)


def text_of(parts: Iterable[Part]) -> str:
    """The parts as a model reads them that is shown no media."""
    return "\n".join([part if isinstance(part, str) else media_notice(part.kind) for part in parts])


class PromptImage(Strict):
    """An image or a PDF's page, and the tokens that stand for it."""

    key: str
    """A SHA-256 of all that its pixels depend on."""
    media: Media
    """Where it comes from, without the source."""
    grid: tuple[int, int]
    """Its rows and columns, in the unit of the model's processor."""
    length: int
    offset: int = 0

    @property
    def end(self) -> int:
        return self.offset + self.length


class Sources(Strict):
    """What Ingress keeps of a prompt's media, so that it can supply any replica with their pixels."""

    files: dict[str, str]
    """By `Media.key`."""
    route: int | None = None
    """What led the conversation to its Preprocess replica."""


def marked_ids(token_ids: "array[int]", images: Iterable[PromptImage]) -> "array[int]":
    """The ids by which to compare prefixes. An image's first ones are replaced by its key, as numbers below zero."""
    marked = token_ids[:]
    for image in images:
        words = array("i", bytes.fromhex(image.key))[: image.length]
        marked[image.offset : image.offset + len(words)] = array("i", [word | _SIGN for word in words])
    return marked
