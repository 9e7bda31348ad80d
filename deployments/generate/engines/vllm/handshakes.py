"""Keeps what each engine core announces when it starts. `AsyncLLM` drops some of it, and sums some over the ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import msgspec
from vllm.v1.engine import EngineCoreReadyResponse
from vllm.v1.engine.core_client import MPClient

from deployments.contracts.capacity import Capacity


@contextmanager
def recorded_handshakes() -> Iterator[list[EngineCoreReadyResponse]]:
    """Collect the handshakes of the cores that start meanwhile, in the order of their data-parallel ranks."""
    handshakes: list[EngineCoreReadyResponse] = []
    apply = MPClient._apply_ready_response

    def note(self: MPClient, payload: bytes) -> None:
        handshakes.append(msgspec.msgpack.decode(payload, type=EngineCoreReadyResponse))
        handshakes.sort(key=lambda handshake: handshake.data_parallel_rank)
        apply(self, payload)

    cast(Any, MPClient)._apply_ready_response = note
    try:
        yield handshakes
    finally:
        cast(Any, MPClient)._apply_ready_response = apply


def capacity_of(handshake: EngineCoreReadyResponse, host_tokens: int) -> Capacity | None:
    """The prefix cache of one core, or None if its model has no KV cache.

    Blocks times their size would be wrong for a hybrid or sliding-window model, whose groups of layers each take blocks
    of their own, and under context parallelism. vLLM's count allows for those, taking histories of `max_model_len`.
    """
    tokens, blocks = handshake.kv_cache_size_tokens, handshake.num_gpu_blocks
    if not tokens or blocks < 2:
        return None
    usable = tokens * (blocks - 1) // blocks  # vLLM keeps one block as a placeholder.
    return Capacity(usable, handshake.max_num_batched_tokens, host_tokens)
