"""Mistral's Tekken vocabulary. The special tokens have the lowest ids, and the ranks of tiktoken follow them."""

import re
from pathlib import Path

import tiktoken

from deployments.contracts.errors import SettingsError
from deployments.model.tekken import BOS, TEKKEN_FILE, Tekken, read_tekken
from deployments.model.tiktoken_chunks import split_for_tiktoken
from deployments.model.tokenizer import Tokenizer

_RESERVED = re.compile(r"<SPECIAL_[0-9]+>")


def _encoding(tekken: Tekken) -> tiktoken.Encoding:
    """A file lists more tokens than its model uses."""
    first, size = tekken.config.default_num_special_tokens, tekken.config.default_vocab_size
    ids = {token.token_bytes: first + token.rank for token in tekken.vocab[: max(size - first, 0)]}
    if list(ids.values()) != list(range(first, size)):
        raise ValueError(f"its vocab must begin with {size - first} different tokens, in the order of their ranks")
    if any(bytes([byte]) not in ids for byte in range(0x100)):
        raise ValueError("its vocab needs a token for every byte")
    return tiktoken.Encoding("tekken", pat_str=tekken.config.pattern, mergeable_ranks=ids, special_tokens={})


class TekkenTokenizer(Tokenizer):
    """It finds the special tokens before it cuts a long text for tiktoken, so that no cut can fall inside one."""

    files = (TEKKEN_FILE,)

    def __init__(self, folder: Path) -> None:
        tekken = read_tekken(folder, Tekken)
        try:
            self._encoding = _encoding(tekken)
        except ValueError as error:
            raise SettingsError(f"{folder / TEKKEN_FILE} is not a Tekken vocabulary: {error}") from None
        named = {token_id: spelling for spelling, token_id in tekken.named_tokens.items()}
        self._special = [named.get(i, f"<SPECIAL_{i}>") for i in range(tekken.config.default_num_special_tokens)]
        self.size = tekken.config.default_vocab_size
        self.added = {spelling: token_id for token_id, spelling in enumerate(self._special)}
        self.special_ids = frozenset(self.added.values())
        self.affixes = ([self.added[BOS]], [])
        # One pattern stands for the hundreds of reserved tokens, each of which would be tried at every `<`.
        spellings = sorted((s for s in self.added if not _RESERVED.fullmatch(s)), key=len, reverse=True)
        self._candidates = re.compile("|".join([*map(re.escape, spellings), _RESERVED.pattern]))

    def encode(self, text: str) -> list[int]:
        token_ids: list[int] = []
        start = 0
        for match in self._candidates.finditer(text):
            if (token_id := self.added.get(match[0])) is not None:
                token_ids += self.encode_literal(text[start : match.start()])
                token_ids.append(token_id)
                start = match.end()
        return token_ids + self.encode_literal(text[start:])

    def encode_literal(self, text: str) -> list[int]:
        return [token for part in split_for_tiktoken(text) for token in self._encoding.encode_ordinary(part)]

    def token_bytes(self, token_id: int) -> bytes:
        if token_id < len(self._special):
            return self._special[token_id].encode()
        return self._encoding.decode_single_token_bytes(token_id) if token_id < self.size else b""
