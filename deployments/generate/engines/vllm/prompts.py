"""Hands a prompt to vLLM. A long one stays packed all the way to the engine's process, and brings its block hashes."""

from typing import Any, Literal, cast

import numpy as np
from vllm.inputs import SingletonInput
from vllm.lora.request import LoRARequest
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor

from deployments.generate.engines.base import Job
from deployments.generate.engines.vllm.block_hashes import SPAN, BlockHasher


async def prompt_of(job: Job, adapter: LoRARequest | None, hasher: BlockHasher | None) -> Any:
    token_ids, salt = job.token_ids(), job.decoding.cache_salt or None
    prompt: dict[str, Any] = {"type": "token", "cache_salt": salt}
    if len(token_ids) < SPAN:
        prompt["prompt_token_ids"] = token_ids.tolist()
    else:
        prompt["prompt_token_ids"] = token_ids
        # With an adapter, vLLM may know an image by another name.
        hasher = None if adapter and job.images else hasher
        prompt["block_hashes"] = await hasher.hashes(token_ids, adapter, salt, job.images) if hasher else None
    return prompt


class PackedInputProcessor(InputProcessor):
    """Also takes a prompt whose ids are a `memoryview`. It checks it like any other, without an object for each id."""

    def process_inputs(self, request_id: str, prompt: Any, *args: Any, **kwargs: Any) -> EngineCoreRequest:
        request = super().process_inputs(request_id, prompt, *args, **kwargs)
        if isinstance(token_ids := prompt.get("prompt_token_ids"), memoryview):
            request.prompt_token_ids = cast(Any, np.asarray(token_ids))  # vLLM sends an array without copying it.
            request.block_hashes = prompt["block_hashes"]
        if mark_sent := prompt.get("mark_sent"):
            mark_sent(request.mm_features)
        return request

    def _validate_model_input(self, prompt_input: SingletonInput, prompt_type: Literal["encoder", "decoder"]) -> None:
        if isinstance(token_ids := prompt_input.get("prompt_token_ids"), memoryview):
            self._validate_prompt_len(len(token_ids), prompt_type)
            ids = np.asarray(token_ids)
            prompt_input = cast(Any, prompt_input) | {"prompt_token_ids": [int(ids.min()), int(ids.max())]}
        super()._validate_model_input(prompt_input, prompt_type)
