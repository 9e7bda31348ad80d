"""Loads the adapters that were added at run time. Each prompt names its own, so a new replica needs no other word."""

import asyncio

from deployments.contracts.errors import InvalidRequest, SettingsError
from deployments.contracts.prompt import LoadedAdapter
from deployments.generate.engines.base import Engine
from deployments.model.files import adapter_folder


class LoadedAdapters:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._loads: dict[str, asyncio.Task[None]] = {}

    async def name_of(self, adapter: LoadedAdapter) -> str:
        """The engine's name for it, once it is loaded."""
        if adapter.id not in self._loads:
            self._loads[adapter.id] = asyncio.create_task(self._load(adapter))
        await asyncio.shield(self._loads[adapter.id])
        return adapter.id

    async def _load(self, adapter: LoadedAdapter) -> None:
        try:
            await self._engine.add_adapter(adapter.id, await asyncio.to_thread(adapter_folder, adapter.location))
        except Exception as error:
            del self._loads[adapter.id]
            raise (InvalidRequest(str(error)) if isinstance(error, SettingsError) else error) from None
