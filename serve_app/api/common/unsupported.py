"""Refusing request fields that would change the reply and that Baton does not honour."""

from collections.abc import Mapping
from typing import Any

from deployments.contracts.errors import InvalidRequest

Unsupported = Mapping[str, tuple[Any, ...]]
"""Maps each unsupported field to the values that are accepted because they have no effect. Null always is."""


ENGINE_INTERNALS: Unsupported = {
    "ec_transfer_params": ({},),
    "kv_transfer_params": ({},),
    "mm_payload": (),
    "return_mm_kwargs": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
}
"""What vLLM adds to the requests of every API."""


def refuse_unsupported(data: Mapping[str, Any], unsupported: Unsupported) -> None:
    for name, value in data.items():
        if name in unsupported and value is not None and value not in unsupported[name]:
            raise InvalidRequest(f"`{name}` is not supported. Leave it out.", name)
