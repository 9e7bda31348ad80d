"""Reads `tekken.json`, in which Mistral publishes a model's vocabulary and the version of its prompt format."""

from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from deployments.contracts.errors import SettingsError

TEKKEN_FILE = "tekken.json"
BOS, EOS = "<s>", "</s>"

_LAST_VERSION_WITH_IMPLIED_TOKENS = 7
_IMPLIED_TOKENS = (
    *("<unk>", BOS, EOS, "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
"""The special tokens of a file that lists none, in the order of their ids."""


class _Config(Struct):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: int
    version: Annotated[str, Meta(pattern=r"^v[0-9]+$")]


class _SpecialToken(Struct):
    rank: int
    token_str: str


class _Token(Struct, gc=False):
    rank: int
    token_bytes: bytes


class _Choice(Struct):
    values: list[str] = []
    default: str | None = None


class _ModelSettings(Struct):
    reasoning_effort: _Choice | None = None


class TekkenHeader(Struct, kw_only=True):
    """All but the ordinary tokens, which take most of the time to read."""

    config: _Config
    special_tokens: list[_SpecialToken] | None = None
    model_settings_builder: _ModelSettings | None = None

    def __post_init__(self) -> None:
        if self.special_tokens is None and self.version > _LAST_VERSION_WITH_IMPLIED_TOKENS:
            raise ValueError(f"version {self.config.version} must list its special_tokens")
        named, count = self.named_tokens, self.config.default_num_special_tokens
        if missing := [token for token in (BOS, EOS) if token not in named]:
            raise ValueError(f"its special_tokens lack {missing[0]}")
        if len(set(named.values())) < len(self.special_tokens or named) or not all(
            spelling and 0 <= rank < count for spelling, rank in named.items()
        ):
            raise ValueError(f"each special token needs a spelling of its own, and a rank of its own below {count}")

    @property
    def version(self) -> int:
        return int(self.config.version[1:])

    @property
    def named_tokens(self) -> dict[str, int]:
        """The ids of the special tokens that have a spelling in the file, or by its version."""
        if self.special_tokens is None:
            return {spelling: rank for rank, spelling in enumerate(_IMPLIED_TOKENS)}
        return {token.token_str: token.rank for token in self.special_tokens}

    @property
    def reasoning_effort(self) -> _Choice:
        """The efforts that the model's prompt can state, which are none before version 15."""
        return (self.model_settings_builder or _ModelSettings()).reasoning_effort or _Choice()


class Tekken(TekkenHeader, kw_only=True):
    vocab: list[_Token]


_Part = TypeVar("_Part", bound=TekkenHeader)


def read_tekken(folder: Path, part: type[_Part]) -> _Part:
    try:
        return msgspec.json.decode((folder / TEKKEN_FILE).read_bytes(), type=part)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise SettingsError(f"{folder / TEKKEN_FILE} is not a Tekken vocabulary: {error}") from None
