"""Embeds a column of a Ray Data set, through the handle of a running Baton."""

from typing import Any

import numpy as np
from ray import serve
from ray.data import ActorPoolStrategy, Dataset


class Embed:
    def __init__(self, application: str, api_key: str | None) -> None:
        self._baton: Any = serve.get_app_handle(application)
        self._api_key = api_key

    async def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        body = {"input": batch["text"], "truncate_prompt_tokens": -1, "priority": 100}
        reply = await self._baton.embeddings.remote(body, api_key=self._api_key)
        return batch | {"vector": np.array([entry["embedding"] for entry in reply["data"]], np.float32)}


def with_vectors(texts: Dataset, application: str = "baton", api_key: str | None = None) -> Dataset:
    """The actors only wait, so they need no CPU. Their number and `batch_size` bound the load on the server."""
    return texts.map_batches(
        Embed, fn_constructor_args=(application, api_key), batch_size=64, num_cpus=0, compute=ActorPoolStrategy(size=1)
    )
