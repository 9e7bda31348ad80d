"""The models that a shared stage has loaded."""

import asyncio
import logging
from collections.abc import Callable
from typing import Generic, TypeVar

from deployments.contracts.errors import Unavailable
from deployments.contracts.model import ModelSpec

logger = logging.getLogger("ray.serve")

Loaded = TypeVar("Loaded")

_MAX_GUESTS = 32


class ModelCache(Generic[Loaded]):
    """The application's own models load at start. One in an application of its own comes with each call."""

    def __init__(self, specs: list[ModelSpec], load: Callable[[ModelSpec], Loaded]) -> None:
        self._load = load
        self._own: dict[str, Loaded] = {}
        for spec in specs:
            self._own |= dict.fromkeys([spec.name, *spec.adapters], load(spec))
        self._externals: list[tuple[ModelSpec, asyncio.Task[Loaded]]] = []
        """The latest used is last."""

    async def get(self, name: str, external: ModelSpec | None) -> Loaded:
        if external is None:
            if name not in self._own:  # During an update, another stage can be a version ahead.
                raise Unavailable(f"The model {name!r} is being deployed.")
            return self._own[name]
        place = next((place for place, (spec, _) in enumerate(self._externals) if spec == external), None)
        entry = (
            (external, asyncio.create_task(asyncio.to_thread(self._load, external)))
            if place is None
            else self._externals.pop(place)
        )
        self._externals = [*self._externals[1 - _MAX_GUESTS :], entry]
        try:
            return await asyncio.shield(entry[1])
        except Exception as error:
            logger.error("The files of the model %r cannot be loaded: %s", name, error)
            self._externals = [other for other in self._externals if other is not entry]
            raise Unavailable(f"The files of the model {name!r} cannot be loaded.") from None
