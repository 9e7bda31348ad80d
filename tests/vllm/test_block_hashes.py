"""Baton's block hashes against those that vLLM's engine core computes for itself. No engine is started."""

import asyncio
import random
from dataclasses import replace
from importlib.util import find_spec

import pytest

from deployments.contracts.media import Media, PromptImage
from deployments.runtime.memory import STATS
from tests.support.jobs import job

pytestmark = pytest.mark.vllm

ALGORITHMS = ["sha256", "sha256_cbor", *(["xxhash", "xxhash_cbor"] if find_spec("xxhash") else [])]
"""vLLM offers the last two only with a package that it does not install."""


def announced(algorithm="sha256", block_size=16, lookahead=0):
    """What an engine core with these settings says when it starts."""
    from vllm.utils.hashing import get_hash_fn_by_name
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.engine import PrefixHashConfig

    kv_cache_utils.init_none_hash(get_hash_fn_by_name(algorithm))
    return PrefixHashConfig(algorithm, block_size, vars(kv_cache_utils).pop("NONE_HASH"), lookahead)


def hasher_of(*configs):
    from deployments.generate.engines.vllm.block_hashes import BlockHasher

    return BlockHasher.for_cores(list(configs))


async def batons(hasher, work, adapter=None):
    from deployments.generate.engines.vllm.prompts import prompt_of

    return (await prompt_of(work, adapter, hasher))["block_hashes"]


def cores(config, work, adapter=None):
    """The request crosses vLLM's wire first, as the default hash is of a pickle, which shows objects' identity."""
    from vllm import SamplingParams
    from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
    from vllm.utils.hashing import get_hash_fn_by_name
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.core_client import _with_packed_prompt
    from vllm.v1.request import Request
    from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

    token_ids = work.sequence.prompt_ids + work.sequence.generated_ids
    images = [MultiModalFeatureSpec(None, "image", i.key, PlaceholderRange(i.offset, i.length)) for i in work.images]
    sent = EngineCoreRequest(
        "r", token_ids, images or None, SamplingParams(), None, 0, adapter, work.decoding.cache_salt, None
    )
    received = MsgpackDecoder(EngineCoreRequest).decode(MsgpackEncoder().encode(_with_packed_prompt(sent)))
    hasher = kv_cache_utils.get_request_block_hasher(
        config.hash_block_size, get_hash_fn_by_name(config.hash_algo), config.num_lookahead_tokens
    )
    kv_cache_utils.NONE_HASH = config.none_hash
    try:
        return Request.from_engine_core_request(received, hasher).block_hashes
    finally:
        del kv_cache_utils.NONE_HASH


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(("block_size", "lookahead"), [(16, 0), (16, 1), (16, 20), (1, 0), (528, 0), (2096, 2)])
async def test_the_hashes_are_the_cores_however_a_history_grows_or_forks(algorithm, block_size, lookahead):
    from vllm.lora.request import LoRARequest

    config, chance = announced(algorithm, block_size, lookahead), random.Random(block_size + lookahead)
    hasher, span = hasher_of(config), max(1024 // block_size, 1) * block_size
    adapters = [None, LoRARequest("a", 1, "/one"), LoRARequest("b", 2, "/one"), LoRARequest("a", 1, "/two")]
    history = [chance.randrange(200_000) for _ in range(3 * span + 1100)]
    edge = 2 * span + lookahead
    turns = [history[:length] for length in (edge - 1, edge, edge + 1, 1024, len(history))]
    turns += [[*history[:at], 7, *history[at + 1 :]] for at in (0, span - 1, span, span + lookahead - 1, edge)]
    cases = [(turn, None, None) for turn in turns]
    cases += [(turns[2], adapter, salt) for adapter in adapters for salt in ("", "a", "lora", "盐")]
    for token_ids, adapter, salt in cases:
        cut = len(token_ids) - chance.choice([0, 5, 1000])
        work = job(token_ids[:cut], generated=token_ids[cut:], cache_salt=salt)
        assert await batons(hasher, work, adapter) == cores(config, work, adapter)


@pytest.mark.parametrize("lookahead", [0, 1, 20])
async def test_the_hashes_are_the_cores_with_images_too(lookahead):
    config, chance = announced(lookahead=lookahead), random.Random(lookahead)
    hasher, media = hasher_of(config), Media(kind="image", key="")
    places = [(3, 4), (9, 4), (1000, 24), (1024, 1100), (2124 + 924, 10), (4000, 100)]
    for _ in range(20):
        images = [PromptImage(chance.choice(["aa", "aa", "bb"]) * 32, media, (1, 1), size, at) for at, size in places]
        work = replace(job([5] * 4100), images=tuple(image for image in images if chance.random() < 0.9))
        assert await batons(hasher, work) == cores(config, work)


async def test_a_turn_hashes_only_its_end_and_a_cold_prompt_lets_other_streams_run():
    hasher, turns = hasher_of(announced()), 0
    cold = asyncio.create_task(batons(hasher, job(list(range(85_000)))))
    while not cold.done():
        turns += 1
        await asyncio.sleep(0)
    assert turns >= 10
    misses = STATS["block_hashes"].misses
    assert (await batons(hasher, job(list(range(85_700)))))[: 85_000 // 16] == cold.result()
    assert STATS["block_hashes"].misses - misses == 0
    await batons(hasher, job(list(range(86_400))))
    assert STATS["block_hashes"].misses - misses == 1


async def test_hashing_is_left_to_cores_that_do_not_hash_or_not_alike():
    assert hasher_of(announced(), announced()) is not None
    assert hasher_of(None) is hasher_of(announced(), None) is hasher_of(announced(), announced(block_size=32)) is None
    assert await batons(None, job([5] * 2000)) is None
