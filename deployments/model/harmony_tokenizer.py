"""gpt-oss's vocabulary, which the Harmony library holds. No tokenizer file is needed."""

from openai_harmony import HarmonyEncodingName, load_harmony_encoding

from deployments.model.tiktoken_chunks import ChunkedTokenizer, split_for_tiktoken


class HarmonyTokenizer(ChunkedTokenizer):
    def __init__(self) -> None:
        self.encoding = load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS)
        # The Rust object is used directly. Its Python wrapper cannot give a token's bytes, and copies its thousand
        # special tokens for each text.
        self._core = self.encoding._inner
        self._named = [token for token in self.encoding.special_tokens_set if "reserved" not in token]
        self.added = {token: self._core.encode(token, [token])[0] for token in self.encoding.special_tokens_set}
        self.special_ids = frozenset(self.added.values())
        self.size = max(self.special_ids) + 1

    def encode(self, text: str) -> list[int]:
        allowed = list(self.added) if "<|reserved_" in text else self._named
        return [token for part in split_for_tiktoken(text) for token in self._core.encode(part, allowed)]

    def encode_literal(self, text: str) -> list[int]:
        # The library holds the GIL, so other threads run only between chunks.
        return [token for part in split_for_tiktoken(text) for token in self._core.encode(part, [])]

    def token_bytes(self, token_id: int) -> bytes:
        return bytes(self._core.decode_bytes([token_id])) if token_id < self.size else b""
