"""The latest requests that went wrong, from all Ingress replicas."""

import asyncio
import time
import uuid
from collections import deque
from contextlib import suppress
from typing import Any

import msgspec
from cachetools import LRUCache

from deployments.contracts.errors import Unavailable
from deployments.runtime.kv_store import KeyValueStore, folder
from serve_app.telemetry.request_log import Line

KEPT_S = 24 * 3600
PUBLISH_S = 2
_FOR_EACH_KEY = 20
_KEYS = 100
_SHOWN = 50


class RecentFailures:
    def __init__(self, kv_store: KeyValueStore, application: str) -> None:
        self._kv_store = kv_store
        self._prefix = folder("failures", application)
        self._key = self._prefix + uuid.uuid4().hex[:12]
        self._own: LRUCache[str, deque[dict[str, Any]]] = LRUCache(_KEYS)
        self._is_changed = False

    def add(self, line: Line) -> None:
        fields = {name: getattr(line, name) for name in ("at", "key", "model", "path", "status", "cause")}
        own = self._own.setdefault(line.key, deque(maxlen=_FOR_EACH_KEY))
        own.append(fields | {"id": line.reply_id or line.id, "problem": line.problem})
        self._is_changed = True

    async def latest(self, key: str | None) -> list[dict[str, Any]]:
        """Of one key, or of all, with the newest first."""
        await self._publish()
        since, found = time.time() - KEPT_S, list[dict[str, Any]]()
        for replica, value in (await self._kv_store.read(self._prefix)).items():
            if not (recent := [failure for failure in msgspec.json.decode(value) if failure["at"] > since]):
                await self._kv_store.delete(replica)
            found += (failure for failure in recent if key in (None, failure["key"]))
        return sorted(found, key=lambda failure: -failure["at"])[:_SHOWN]

    async def keep(self) -> None:
        while True:
            await asyncio.sleep(PUBLISH_S)
            with suppress(Unavailable):
                await self._publish()

    async def _publish(self) -> None:
        if self._is_changed:
            self._is_changed = False
            await self._kv_store.put(self._key, msgspec.json.encode([f for own in self._own.values() for f in own]))
