"""The LoRA adapters that were added at run time. All Ingress replicas follow one list on Ray's head."""

import asyncio
from contextlib import suppress
from urllib.parse import quote, unquote

import msgspec

from deployments.contracts.errors import Unavailable
from deployments.contracts.prompt import LoadedAdapter
from deployments.runtime.kv_store import KeyValueStore, folder
from serve_app.discovery.catalogue import Catalogue

FOLLOW_S = 0.5


class SharedAdapters:
    def __init__(self, kv_store: KeyValueStore, application: str, catalogue: Catalogue) -> None:
        self._kv_store = kv_store
        self._prefix = folder("adapters", application)
        self._catalogue = catalogue

    async def put(self, name: str, adapter: LoadedAdapter | None) -> None:
        key = self._prefix + quote(name, safe="")
        await (self._kv_store.put(key, msgspec.json.encode(adapter)) if adapter else self._kv_store.delete(key))
        await self.read()

    async def read(self) -> None:
        found = await self._kv_store.read(self._prefix)
        self._catalogue.set_adapters(
            {
                unquote(key.removeprefix(self._prefix)): msgspec.json.decode(value, type=LoadedAdapter)
                for key, value in sorted(found.items())
            }
        )

    async def follow(self) -> None:
        while True:
            with suppress(Unavailable):
                await self.read()
            await asyncio.sleep(FOLLOW_S)
