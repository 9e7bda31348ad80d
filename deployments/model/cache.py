"""The models whose tokenizers and templates a Preprocess or Postprocess replica has loaded."""

import asyncio
import logging
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec
from cachetools import LRUCache

from deployments.contracts.errors import Unavailable
from deployments.contracts.model import ModelSpec

logger = logging.getLogger("ray.serve")

Loaded = TypeVar("Loaded")

_MAX_EXTERNAL_MODELS = 32


class ModelCache(Generic[Loaded]):
    """The application's own models load at start. An external model loads at the first call that carries its spec."""

    def __init__(self, specs: list[ModelSpec], load: Callable[[ModelSpec], Loaded]) -> None:
        self._load = load
        self._own: dict[str, Loaded] = {}
        for spec in specs:
            self._own |= dict.fromkeys([spec.name, *spec.adapters], load(spec))
        self._external: LRUCache[bytes, asyncio.Task[Loaded]] = LRUCache(_MAX_EXTERNAL_MODELS)

    async def get(self, name: str, external_spec: bytes | None) -> Loaded:
        if external_spec is None:
            if name not in self._own:  # During an update, the calling stage may already have the new config.
                raise Unavailable(f"The model {name!r} is being deployed.")
            return self._own[name]
        if (loading := self._external.get(external_spec)) is None:
            loading = asyncio.create_task(asyncio.to_thread(self._load_external, external_spec))
            self._external[external_spec] = loading
        try:
            return await asyncio.shield(loading)
        except Exception as error:
            logger.error("The files of the model %r cannot be loaded: %s", name, error)
            if self._external.get(external_spec) is loading:
                del self._external[external_spec]
            raise Unavailable(f"The files of the model {name!r} cannot be loaded.") from None

    def _load_external(self, external_spec: bytes) -> Loaded:
        return self._load(msgspec.msgpack.decode(external_spec, type=ModelSpec))
