"""The engine that the benchmark stands for, and how it is scaled down so that a point takes minutes.

The unscaled engine caches 2,237,040 tokens, which is about 22 histories. A step takes 6 ms, and 15 ns for each token of
context that it decodes from. Each prefilled token adds 15 µs, and 0.7 ns for each token before it.

Prompts, outputs and the cache are divided by `tokens`, and all times by `time`. One scaled token stands for `tokens`
real ones, and so does one scaled step. So the costs of a step and of a prefilled token are multiplied by
`tokens / time`, and the two costs that also grow with the context by `tokens² / time`. The servers' own time on the CPU
cannot be scaled, so it counts `time` times over in the figures.
"""

import math
import random
from dataclasses import dataclass
from typing import Any

from benchmarks.peers.model import SIZES, Size
from tests.support.vllm import simulated

KV_TOKENS = 2_237_040
_STEP_MS, _CONTEXT_NS, _TOKEN_MS, _PREFILL_CONTEXT_NS = 6, 15, 0.015, 0.7
_MILD_PREFILL = 0.2
_CONTEXT = 204_800
"""The traces have up to 200,000 tokens."""
_BATCH_TOKENS = 4096
"""This is not divided. A scaled step decodes `tokens` real tokens of each sequence, so a divided chunk would let the
decoding get ahead during a long prefill, where a real engine spends nearly all its time on the prefill."""


@dataclass(frozen=True)
class Scale:
    tokens: float = 1
    time: float = 1

    def output(self, tokens: int, chance: random.Random) -> int:
        """Rounded at random, so that the mean is kept."""
        return max(1, math.floor(tokens / self.tokens + chance.random()))


def simulated_engine(scale: Scale, is_mild: bool) -> Size:
    """On the mild cliff, prefill is a fifth as dear."""
    linear, square = scale.tokens / scale.time, scale.tokens**2 / scale.time
    prefill = _MILD_PREFILL if is_mild else 1
    gpu = simulated(
        step_ms=_STEP_MS * linear,
        sequence_ms=0,
        context_ns=_CONTEXT_NS * square,
        token_ms=_TOKEN_MS * linear * prefill,
        prefill_context_ns=_PREFILL_CONTEXT_NS * square * prefill,
        kv_tokens=round(KV_TOKENS / scale.tokens),
    )
    limits = {"max_num_seqs": 256, "max_num_batched_tokens": _BATCH_TOKENS}
    return _with_context(SIZES["tiny"], math.ceil(_CONTEXT / scale.tokens), gpu | limits)


def real_engine() -> Size:
    return _with_context(SIZES["8b"], _CONTEXT, {})


def real_kv_tokens() -> int:
    """Each layer keeps a key and a value for each KV head, in numbers of two bytes."""
    shape, memory = (size := real_engine()).shape, size.engine_args["kv_cache_memory_bytes"]
    return memory // (shape["num_hidden_layers"] * 2 * shape["num_key_value_heads"] * shape["head_dim"] * 2)


def _with_context(size: Size, context: int, engine_args: dict[str, Any]) -> Size:
    shape = size.shape | {"max_position_embeddings": _CONTEXT}
    return Size(shape, size.engine_args | engine_args | {"max_model_len": context}, divisor=1)
