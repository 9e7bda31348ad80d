"""Kimi's tiktoken vocabulary, read without running the repository's Python code."""

import base64
from pathlib import Path

import tiktoken

from deployments.contracts.errors import SettingsError
from deployments.model.tiktoken_chunks import ChunkedTokenizer, split_for_tiktoken
from deployments.model.tokenizer import TokenizerConfig

_CONTROL_TOKENS = 256
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_SPLIT = "|".join(
    [
        r"[\p{Han}]+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


def _read_ranks(file: Path) -> dict[bytes, int]:
    try:
        rows = (line.split() for line in file.read_bytes().splitlines() if line)
        return {base64.b64decode(token): int(rank) for token, rank in rows}
    except ValueError as error:
        raise SettingsError(f"{file} is not a tiktoken vocabulary: {error}") from None


class TiktokenTokenizer(ChunkedTokenizer):
    files = ("tiktoken.model",)

    def __init__(self, folder: Path, config: TokenizerConfig) -> None:
        ranks = _read_ranks(folder / "tiktoken.model")
        self.size = len(ranks) + _CONTROL_TOKENS
        control = {
            token_id: config.added.get(token_id, {"content": f"<|reserved_token_{token_id}|>", "special": True})
            for token_id in range(len(ranks), self.size)
        }
        self.added = {token["content"]: token_id for token_id, token in control.items()}
        self.special_ids = frozenset(token_id for token_id, token in control.items() if token.get("special"))
        self._encoding = tiktoken.Encoding(
            folder.name, pat_str=_SPLIT, mergeable_ranks=ranks, special_tokens=self.added
        )

    def encode(self, text: str) -> list[int]:
        return [
            token for part in split_for_tiktoken(text) for token in self._encoding.encode(part, allowed_special="all")
        ]

    def encode_literal(self, text: str) -> list[int]:
        return [token for part in split_for_tiktoken(text) for token in self._encoding.encode_ordinary(part)]

    def token_bytes(self, token_id: int) -> bytes:
        return self._encoding.decode_single_token_bytes(token_id) if token_id < self.size else b""
