"""The interface that the stages need from a tokenizer, whichever library is behind it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from deployments.model.files import read_object
from deployments.model.tekken import BOS, EOS, TEKKEN_FILE

_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")


class TokenizerConfig:
    """`tokenizer_config.json`, with the older `special_tokens_map.json` filling its gaps."""

    def __init__(self, folder: Path) -> None:
        self.values = read_object(folder / "special_tokens_map.json") | read_object(folder / "tokenizer_config.json")
        self.named = {name: _spelling(self.values[name]) for name in _NAMED_TOKENS if self.values.get(name)}
        if (folder / TEKKEN_FILE).is_file():
            self.named = {"bos_token": BOS, "eos_token": EOS} | self.named
        self.added: dict[int, dict[str, Any]] = {
            int(token_id): token for token_id, token in (self.values.get("added_tokens_decoder") or {}).items()
        }


def _spelling(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


class Tokenizer(ABC):
    """A model's vocabulary. Encoding never holds the GIL for long, so a long text can be encoded in a thread."""

    size: int
    """One more than the highest id."""
    added: dict[str, int]
    """The tokens that are found by their spelling before the rest of a text is split."""
    special_ids: frozenset[int]
    """The ids of the added tokens that `skip_special_tokens` erases."""
    files: tuple[str, ...] = ()
    """The files that it was read from. There are none if a library holds the vocabulary."""
    affixes: tuple[list[int], list[int]] = ([], [])
    """The ids, such as BOS, that belong before and after a text that has no template."""
    restart_context = 0
    """How many characters before a position `can_restart` reads."""

    @cached_property
    def standalone(self) -> frozenset[str]:
        """The special tokens whose match neither depends on the text before them nor consumes any of it."""
        return frozenset(spelling for spelling, token_id in self.added.items() if token_id in self.special_ids)

    def chunks(self, text: str, offset: int = 0) -> Iterable[str]:
        """The chunks into which `encode` splits a long text, regardless of the tokens in it.

        `offset` is the place of this text in a longer one, at which `can_restart` must hold.
        """
        return [text]

    def can_restart(self, text: str, position: int) -> bool:
        """Whether the chunks on each side of a position are independent of the text on the other side."""
        return True

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Encode a text in which the spelling of an added token becomes that token. No BOS or EOS is added."""

    @abstractmethod
    def encode_literal(self, text: str) -> list[int]:
        """Encode a piece from inside a prompt, taking the spellings of added tokens as ordinary text."""

    @abstractmethod
    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to a text. Empty for an id that the vocabulary lacks."""

    def spelling(self, token_id: int) -> str:
        """The token as the vocabulary writes it."""
        return "".join(BYTE_ALPHABET[byte] for byte in self.token_bytes(token_id))

    def decode(self, token_ids: list[int]) -> str:
        return b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")

    def with_special_tokens(self, token_ids: list[int]) -> list[int]:
        """Add the `affixes`, such as BOS, to a text's ids, unless the text has spelled them already."""
        before, after = self.affixes
        if token_ids[: len(before)] != before:
            token_ids = before + token_ids
        return token_ids + after if token_ids[len(token_ids) - len(after) :] != after else token_ids


def _byte_alphabet() -> list[str]:
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    stand_ins = iter(range(0x100, 0x200))
    return [chr(byte if byte in printable else next(stand_ins)) for byte in range(0x100)]


BYTE_ALPHABET = _byte_alphabet()
"""The character that a byte-level vocabulary writes for each byte."""
