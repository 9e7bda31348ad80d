"""Fields of OpenAI's and vLLM's requests that would change the reply and that Baton does not honour."""

from collections.abc import Mapping
from typing import Any

from deployments.contracts.errors import InvalidRequest

Unsupported = Mapping[str, tuple[Any, ...]]
"""Each field with the values, beside null, that ask for nothing."""

COMMON: Unsupported = {
    "bad_words": ([],),
    "best_of": (1,),
    "ec_transfer_params": ({},),
    "kv_transfer_params": ({},),
    "length_penalty": (1,),
    "logprob_token_ids": ([],),
    "prompt_logprobs": (),
    "repetition_detection": ({},),
    "return_weight_versions": (False,),
    "routed_experts_prompt_start": (0,),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
}


def refuse_unsupported(data: Mapping[str, Any], unsupported: Unsupported) -> None:
    for name, value in data.items():
        if name in unsupported and value is not None and value not in unsupported[name]:
            raise InvalidRequest(f"`{name}` is not supported. Leave it out.", name)
