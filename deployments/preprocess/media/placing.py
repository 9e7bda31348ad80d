"""Gives a conversation's images their places: a mark in a message's text, and later their tokens in the prompt.

With marks, the steps between rewrite and cache plain text, whichever images it stands for.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

from msgspec.structs import replace

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.media import Part, PromptImage
from deployments.contracts.request import Message
from deployments.contracts.token_ids import ID_BYTES, pack_ids
from deployments.preprocess.media.reader import Contents

IMAGE_MARK = "\udbfd"
"""Like `GUARD`, it cannot occur in a client's text."""
_TOO_OLD = "[An earlier image was left out here, to keep within the limit on images.]"
_FOLLOWS = "[The image follows in the user's next message.]"

_Read = list[str | PromptImage]


def with_marks(
    messages: list[Message], contents: Iterable[Contents], max_images: int
) -> tuple[list[Message], list[PromptImage]]:
    """`contents` are those of `media_of(messages)`. The images are returned in the order of their marks."""
    remaining = iter(contents)
    read = {place: _read(each.parts, remaining, max_images) for place, each in enumerate(messages) if each.parts}
    images = [part for parts in read.values() for part in parts if isinstance(part, PromptImage)]
    # Leaving out one more in each turn would change the prompt's start every time, and so spoil the prefix cache.
    step = max(max_images // 4, 1)
    surplus = -(max(len(images) - max_images, 0) // -step) * step
    surplus = min(surplus, len(images) - sum(image.media.param is not None for image in images))
    too_old = iter(range(surplus))
    marked = list(messages)
    for place, parts in read.items():
        kept = [part if isinstance(part, str) or next(too_old, None) is None else _TOO_OLD for part in parts]
        marked[place] = replace(messages[place], content=_marked_text(kept), parts=None)
    return marked, [replace(image, media=replace(image.media, param=None)) for image in images[surplus:]]


def _read(parts: list[Part], contents: Iterator[Contents], max_images: int) -> _Read:
    read: _Read = []
    count = 0
    for part in parts:
        if isinstance(part, str):
            read.append(part)
            continue
        own, problem = next(contents)
        count += sum(isinstance(each, PromptImage) for each in own)
        if part.param and count > max_images:
            problem = f"goes beyond the limit of {max_images} images in a request"
        if problem:
            read.append(part.left_out(problem))
        else:
            media = replace(part, source=None)
            read += (each if isinstance(each, str) else replace(each, media=media) for each in own)
    return read


def _marked_text(parts: _Read) -> str:
    """Texts are joined by a line break, as everywhere. Nothing is added beside an image, as in Transformers."""
    runs = groupby([part if isinstance(part, str) else IMAGE_MARK for part in parts], IMAGE_MARK.__eq__)
    return "".join(("" if is_image else "\n").join(run) for is_image, run in runs)


def template_parts(text: str) -> list[dict[str, str]]:
    """A text with marks, as the content parts that templates read."""
    parts = []
    for piece in text.split(IMAGE_MARK):
        parts += [*([{"type": "text", "text": piece}] if piece else []), {"type": "image"}]
    return parts[:-1]


def with_images_after_results(messages: list[Message]) -> list[Message]:
    """Move the images of each run of results into a user's turn behind it."""
    if not any(message.role == "tool" and IMAGE_MARK in message.content for message in messages):
        return messages
    moved: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        texts = []
        for number, message in enumerate(run, start=1):
            if is_result and (count := message.content.count(IMAGE_MARK)):
                texts.append(f"From tool result {number}:{IMAGE_MARK * count}")
                message = replace(message, content=message.content.replace(IMAGE_MARK, _FOLLOWS))
            moved.append(message)
        if texts:
            moved.append(Message("user", "\n".join(texts)))
    return moved


def expanded(
    token_ids: "array[int]",
    placeholder: int,
    images: list[PromptImage],
    ids_of: Callable[[tuple[int, int]], "array[int]"],
) -> tuple["array[int]", list[PromptImage]]:
    """Replace each placeholder with the tokens of its image, and give the image its offset."""
    places = list(_places(token_ids.tobytes(), pack_ids([placeholder])))
    if len(places) != len(images):
        raise InvalidRequest(f"The chat template shows {len(places)} of the {len(images)} images.", "messages")
    whole, placed, start = array("i"), [], 0
    for place, image in zip(places, images, strict=True):
        whole += token_ids[start:place]
        placed.append(replace(image, offset=len(whole)))
        whole += ids_of(image.grid)
        start = place + 1
    return whole + token_ids[start:], placed


def _places(packed: bytes, token: bytes) -> Iterator[int]:
    found = -1
    while (found := packed.find(token, found + 1)) >= 0:
        if found % ID_BYTES == 0:
            yield found // ID_BYTES


def cut(
    token_ids: "array[int]", images: Sequence[PromptImage], start: int, end: int
) -> tuple["array[int]", list[PromptImage]]:
    """Keep the tokens from `start` to `end`, without what would be left of an image that either one cuts through."""
    start = next((image.end for image in images if image.offset < start < image.end), start)
    end = next((image.offset for image in images if image.offset < end < image.end), end)
    kept = [replace(image, offset=image.offset - start) for image in images if start <= image.offset < end]
    return token_ids[start:end], kept
