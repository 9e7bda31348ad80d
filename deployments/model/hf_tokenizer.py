"""Loads a Hugging Face tokenizer with the `tokenizers` library alone, because Transformers would import torch."""

import json
import re
from functools import cached_property
from itertools import islice
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from deployments.contracts.errors import ContextOverflow, SettingsError
from deployments.model.tokenizer import BYTE_ALPHABET, Tokenizer, TokenizerConfig
from deployments.runtime.deadline import check_deadline

_BYTES = {character: byte for byte, character in enumerate(BYTE_ALPHABET)}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PIECE_CHARACTERS = 500_000
MAX_TEXT_TOKENS = 2**21
MAX_UNSPLIT_BYTES = 6 * 2**20
_WORD_START = re.compile(r"(?<=\S) (?=\w)|(?<=\n)(?=\w)")
_TRIED_PLACES = 20
_CONTEXT_CHARACTERS = 1000


def _from_merges(folder: Path, config: TokenizerConfig) -> tokenizers.Tokenizer:
    """Build a tokenizer from `vocab.json` and `merges.txt`. They name no pre-tokenizer, so its class decides that."""
    backend = tokenizers.Tokenizer(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
    backend.decoder = decoders.ByteLevel()
    kind = str(config.values.get("tokenizer_class")).removesuffix("Fast")
    prefix_space = bool(config.values.get("add_prefix_space"))
    if kind == "Qwen2Tokenizer":
        backend.normalizer = normalizers.NFC()
        split = pre_tokenizers.Split(tokenizers.Regex(_QWEN_SPLIT), behavior="isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    elif kind == "GPT2Tokenizer":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    else:
        raise SettingsError(f"{folder} needs a tokenizer.json, because its tokenizer_class is {kind}.")
    return backend


def _load(folder: Path, config: TokenizerConfig) -> tokenizers.Tokenizer:
    file = folder / "tokenizer.json"
    try:
        backend = tokenizers.Tokenizer.from_file(str(file)) if file.is_file() else _from_merges(folder, config)
    except SettingsError:
        raise
    except Exception as error:  # The library raises nothing more specific.
        raise SettingsError(f"The tokenizer in {folder} cannot be read: {error}") from None
    backend.no_truncation()
    backend.no_padding()
    known = backend.get_added_tokens_decoder()
    backend.add_tokens(
        [
            tokenizers.AddedToken(token["content"], **{key: token[key] for key in _TOKEN_OPTIONS if key in token})
            for token_id, token in sorted(config.added.items())
            if token_id not in known
        ]
    )
    backend.add_special_tokens([token for token in config.named.values() if _is_plain_entry(backend, token)])
    return backend


def _is_plain_entry(backend: tokenizers.Tokenizer, token: str) -> bool:
    token_id = backend.token_to_id(token)
    return token_id is not None and token_id not in backend.get_added_tokens_decoder()


class HFTokenizer(Tokenizer):
    def __init__(self, folder: Path, config: TokenizerConfig) -> None:
        self.backend = _load(folder, config)
        self.files = ("tokenizer.json",) if (folder / "tokenizer.json").is_file() else ("vocab.json", "merges.txt")
        added = self.backend.get_added_tokens_decoder()
        self.added = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = frozenset(
            token_id for token_id, token in added.items() if token.special or token.content in config.named.values()
        )
        self.standalone = frozenset(
            t.content for t in added.values() if t.special and not (t.lstrip or t.single_word or t.normalized)
        )
        if any(token.single_word for token in added.values()):  # Such a token depends on what follows it.
            self.standalone = frozenset()
        self.size = max(self.backend.get_vocab_size(), max(added, default=0) + 1)
        self.affixes = self._find_affixes(config)
        self._bytes = {token_id: spelling.encode() for spelling, token_id in self.added.items()}
        self._byte_level = "ByteLevel" in repr(self.backend.decoder)

    def encode(self, text: str) -> list[int]:
        return _encode(self.backend, text)

    def encode_literal(self, text: str) -> list[int]:
        return _encode(self._literal, text)

    def token_bytes(self, token_id: int) -> bytes:
        if (data := self._bytes.get(token_id)) is None:
            data = self._bytes[token_id] = self._look_up(token_id)
        return data

    def spelling(self, token_id: int) -> str:
        return self.backend.id_to_token(token_id) or ""

    def decode(self, token_ids: list[int]) -> str:
        # A SentencePiece decoder also removes the space that encoding put before the text.
        # Unlike `decode`, this releases the interpreter lock.
        return str(self.backend.decode_batch([token_ids], skip_special_tokens=False)[0])

    def _look_up(self, token_id: int) -> bytes:
        spelling = self.spelling(token_id)
        if self._byte_level:
            return b"".join(bytes([_BYTES[char]]) if char in _BYTES else char.encode() for char in spelling)
        if match := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(match[1])
        # A token that is decoded alone loses its leading space, so it is decoded after another.
        anchor = self.encode("a")
        return self.decode([*anchor, token_id]).removeprefix(self.decode(anchor)).encode()

    def _find_affixes(self, config: TokenizerConfig) -> tuple[list[int], list[int]]:
        sample = self.backend.encode("a", add_special_tokens=True)
        own = [index for index, added in enumerate(sample.special_tokens_mask) if not added]
        before, after = sample.ids[: own[0]], sample.ids[own[-1] + 1 :]
        if config.values.get("add_bos_token") and (bos := config.named.get("bos_token")) in self.added:
            before = [self.added[bos]]
        return before, after

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        """The same vocabulary without its added tokens, and with no space put before a text."""
        layout = json.loads(self.backend.to_str()) | {"added_tokens": [], "post_processor": None}
        splitter = layout["pre_tokenizer"] or {}
        for step in splitter.get("pretokenizers", [splitter]):
            if step.get("prepend_scheme") == "first":
                step["prepend_scheme"] = "never"
        if layout["model"].get("type") == "BPE":
            # SentencePiece vocabularies list their control tokens, which must not be found there either.
            layout["model"]["ignore_merges"] &= not any(token in layout["model"]["vocab"] for token in self.added)
        return tokenizers.Tokenizer.from_str(json.dumps(layout))


def _encode_whole(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    # Unlike `encode`, this releases the interpreter lock and tracks no offsets.
    token_ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return token_ids


def _encode(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    """The library takes 170 bytes of memory for each byte of text, so a huge one is encoded in pieces."""
    if len(text) <= _PIECE_CHARACTERS:
        return _encode_whole(backend, text)
    token_ids, start = list[int](), 0
    while start < len(text):
        check_deadline()
        places = islice(_WORD_START.finditer(text, start + _PIECE_CHARACTERS, start + MAX_UNSPLIT_BYTES), _TRIED_PLACES)
        end = next((found.start() for found in places if _can_split(backend, text, found.start())), len(text))
        if len((piece := text[start:end]).encode()) > MAX_UNSPLIT_BYTES:
            size = f"{MAX_UNSPLIT_BYTES // 2**20} MiB"
            raise ContextOverflow(f"prompt is too long: it has over {size} of text that the tokenizer cannot split")
        token_ids += _encode_whole(backend, piece)
        if len(token_ids) > MAX_TEXT_TOKENS:
            raise ContextOverflow(f"prompt is too long: one of its texts has over {MAX_TEXT_TOKENS} tokens")
        start = end
    return token_ids


def _can_split(backend: tokenizers.Tokenizer, text: str, place: int) -> bool:
    before, after = text[place - _CONTEXT_CHARACTERS : place], text[place : place + _CONTEXT_CHARACTERS]
    return _encode_whole(backend, before) + _encode_whole(backend, after) == _encode_whole(backend, before + after)
