"""An engine with a host tier behind a small KV cache."""

from dataclasses import replace

import pytest

from deployments.contracts.capacity import Capacity
from tests.support.jobs import job, steps_of
from tests.support.models import load
from tests.support.vllm import IS_SIMULATED, RANDOM_WEIGHTS, simulated, started

pytestmark = pytest.mark.vllm

BLOCK, HISTORY, GPU_TOKENS, HOST_TOKENS, COPY_MS = 16, 1024, 2048, 8192, 0.1
TOKEN_BYTES = 128 if IS_SIMULATED else 30 * 2 * 3 * 64 * 2  # SmolLM2's layers, K and V, heads, their size, bfloat16.
ARGS = RANDOM_WEIGHTS | {
    "block_size": BLOCK,
    "num_gpu_blocks_override": GPU_TOKENS // BLOCK + 1,
    "max_num_batched_tokens": 512,
    "max_num_seqs": 4,
    "kv_offloading_size": HOST_TOKENS * TOKEN_BYTES / 2**30,
    **simulated(step_ms=0, copy_ms=COPY_MS),
}


async def cached(engine, conversation, rank=None):
    turn = replace(job([conversation] * (HISTORY + 1), 2), rank=rank)
    return (await steps_of(engine, turn))[0].cached_tokens


async def test_a_history_that_the_gpu_evicted_comes_back_from_the_host():
    async with started(load(engine="vllm", engine_args=ARGS)) as engine:
        assert engine.capacities() == [Capacity(GPU_TOKENS, 512, HOST_TOKENS)]
        assert [await cached(engine, 100), await cached(engine, 100)] == [0, HISTORY]
        assert engine.reload_seconds(0) == 0

        # With seven more, the host tier is exactly full. They include those that are on the GPU.
        assert [await cached(engine, other) for other in range(101, 108)] == [0] * 7
        assert [await cached(engine, 100), await cached(engine, 101)] == [HISTORY] * 2
        assert engine.reload_seconds(0) > 0
        if IS_SIMULATED:
            assert engine.reload_seconds(0) == pytest.approx(2 * HISTORY * COPY_MS / 1000)

        # One more evicts the history that was used longest ago, and not the one that was stored first.
        assert [await cached(engine, conversation) for conversation in (108, 100, 102)] == [0, HISTORY, 0]
