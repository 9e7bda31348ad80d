"""Computes the hashes of vLLM's prefix cache for a long prompt, reusing those of the conversation's last turn.

Without them, the engine's process hashes every block of the history again at each turn. It checks only how many it
gets, so they come from vLLM's own hasher, set up as the engine says when it starts.
"""

import asyncio
import hashlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from sys import getsizeof
from typing import Any

import msgspec
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.engine import PrefixHashConfig

from deployments.contracts.media import PromptImage
from deployments.runtime.memory import Cache

SPAN = 1024
"""About how many tokens one entry of the cache covers."""
_BLOCKS_AT_ONCE = 512
"""How many blocks are hashed before other streams get a turn. They take about 2 ms."""

_decode_keys = msgspec.msgpack.Decoder(tuple[LoRARequest | None, str | None]).decode


@dataclass(slots=True)
class _Request:
    """What vLLM's hasher reads of a request. It hashes the blocks after `block_hashes`, as far as `num_tokens`."""

    all_token_ids: memoryview
    _all_token_ids: memoryview
    lora_request: LoRARequest | None
    cache_salt: str | None
    num_tokens: int = 0
    block_hashes: list[bytes] = field(default_factory=list)
    mm_features: list[MultiModalFeatureSpec] = field(default_factory=list)
    prompt_embeds: None = None


def _feature(image: PromptImage) -> MultiModalFeatureSpec:
    fresh_key = image.key.encode().decode()
    return MultiModalFeatureSpec(None, "image", fresh_key, PlaceholderRange(image.offset, image.length))


class BlockHasher:
    def __init__(self, config: PrefixHashConfig) -> None:
        self._config = config
        self._hasher = kv_cache_utils.get_request_block_hasher(
            config.hash_block_size, get_hash_fn_by_name(config.hash_algo), config.num_lookahead_tokens
        )
        self._span = max(SPAN // config.hash_block_size, 1) * config.hash_block_size
        self._spans: Cache[bytes, tuple[bytes, ...]] = Cache("block_hashes")
        """The hashes of a span's blocks, by a SHA-256 of all that they depend on."""

    @classmethod
    def for_cores(cls, configs: list[PrefixHashConfig | None]) -> "BlockHasher | None":
        """None if the cores hash nothing, or not all alike, since vLLM may give a request to any of them."""
        config = configs[0] if configs else None
        return cls(config) if config and configs.count(config) == len(configs) else None

    async def hashes(
        self, token_ids: memoryview, adapter: LoRARequest | None, salt: str | None, images: Sequence[PromptImage] = ()
    ) -> list[bytes]:
        # vLLM's default hash is of a pickle, which shows whether equal strings are one object. So the hasher gets them
        # freshly decoded, as in the engine's process.
        keys = msgspec.msgpack.encode((adapter, salt))
        request, prefix = _Request(token_ids, token_ids, *_decode_keys(keys)), hashlib.sha256(keys)
        request.mm_features = list(map(_feature, images))
        new_blocks, unhashed = 0, deque(images)
        # With a draft model, a block's hash also covers some tokens after the block.
        for end in range(self._span + self._config.num_lookahead_tokens, len(token_ids) + 1, self._span):
            prefix.update(token_ids[request.num_tokens : end])
            while unhashed and unhashed[0].offset < end:
                image = unhashed.popleft()
                prefix.update(f"{image.key} {image.offset} {image.length}".encode())
            request.num_tokens = end
            if (span := self._spans.get(key := prefix.digest())) is None:
                span = self._next_hashes(request)
                self._spans.put(key, span, getsizeof(span) + sum(map(getsizeof, span)))
                if (new_blocks := new_blocks + len(span)) >= _BLOCKS_AT_ONCE:
                    new_blocks = 0
                    await asyncio.sleep(0)
            request.block_hashes += span
        request.num_tokens = len(token_ids)
        request.block_hashes += self._next_hashes(request)
        return request.block_hashes

    def _next_hashes(self, request: Any) -> tuple[bytes, ...]:
        # The hasher takes the first block's parent from this global, which vLLM sets only in the engine's process.
        kv_cache_utils.NONE_HASH = kv_cache_utils.BlockHash(self._config.none_hash)
        return tuple(self._hasher(request))
