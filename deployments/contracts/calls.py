"""The methods that one stage can call on another, and the bodies that have no other home.

| Method | Stage | Body | Items in reply |
| --- | --- | --- | --- |
| `prepare` | Preprocess | `Request` | one `Prompt` |
| `tokenize` | Preprocess | `TokenizeRequest` | one `Tokenized` |
| `detokenize` | Preprocess | `DetokenizeRequest` | one `Detokenized` |
| `pixels` | Preprocess | `PixelsRequest` | one `Pixels` |
| `reply` | Postprocess | `Prompt` | `Accepted`, then each `Batch` |
| `generate` | Generate | `Prompt` | `Accepted`, then each `Step` |
"""

from typing import Literal

from deployments.contracts.base import Strict, Tolerant
from deployments.contracts.media import PromptImage
from deployments.contracts.request import Input

Method = Literal["prepare", "tokenize", "detokenize", "pixels", "reply", "generate"]

SMALL_CALL_BYTES = 16_000
"""A call to Preprocess with a body up to this size takes milliseconds, so it needs no thread and no cached history."""


class TokenizeRequest(Strict):
    input: Input
    add_special_tokens: bool
    with_spellings: bool


class DetokenizeRequest(Strict):
    token_ids: list[int]
    with_pieces: bool = False


class Detokenized(Tolerant):
    text: str
    pieces: list[tuple[str, bool]] | None = None
    """Runs of text and the control tokens between them, if they were asked for. A control token is marked True."""


class PixelsRequest(Strict):
    images: list[PromptImage]
    """Their media have a source only once the replica has asked for it."""


class Pixels(Tolerant):
    by_key: dict[str, bytes]
