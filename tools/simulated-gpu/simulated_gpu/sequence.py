"""The state that the simulated device keeps for each request."""

import random
from typing import Any

from vllm import PoolingParams, SamplingParams
from vllm.v1.core.sched.output import NewRequestData


class Sequence:
    def __init__(self, request: NewRequestData) -> None:
        self.id: str = request.req_id
        self.tokens: list[int] = list(request.prefill_token_ids)
        self.prompt_length: int = request.prompt_len
        self.sampling: SamplingParams = request.sampling_params or SamplingParams()
        self.pooling: PoolingParams | None = request.pooling_params
        self.seed: int = (random.getrandbits(63) if self.sampling.seed is None else self.sampling.seed) % 2**64
        self.adapter_id: int | None = request.lora_request.lora_int_id if request.lora_request else None
        self.past: Any = None  # Transformers' cache, with real logits.
        self.scripted: list[int] | None = None  # The reply that a script has for it, once that is known.
        self.is_plain = not (
            self.sampling.structured_outputs
            or self.sampling.logit_bias
            or self.sampling.allowed_token_ids
            or self.sampling.min_tokens
            or self.sampling.logprobs is not None
        )

    @property
    def generated(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def wants_prompt_scores(self) -> bool:
        return self.sampling.prompt_logprobs is not None and len(self.tokens) == self.prompt_length
