"""The cluster's key-value store, through which replicas share their metrics and counts. It is a table on Ray's head."""

import asyncio
from collections.abc import Awaitable
from typing import Protocol, TypeVar
from urllib.parse import quote

from deployments.contracts.errors import Unavailable
from deployments.runtime.ray_private import InternalKeyValues

Result = TypeVar("Result")

_NAMESPACE = b"baton"
_TIMEOUT_S = 3


def folder(*parts: str) -> str:
    """A key prefix that no other list of parts shares."""
    return "".join(f"{quote(part, safe='')}/" for part in parts)


class KeyValueStore(Protocol):
    """Every failure is an `Unavailable`."""

    async def put(self, key: str, value: bytes, overwrite: bool = True) -> bool:
        """Return whether the key is new."""

    async def read(self, prefix: str) -> dict[str, bytes]: ...

    async def delete(self, key: str) -> None: ...


async def _bounded(call: Awaitable[Result]) -> Result:
    try:
        return await asyncio.wait_for(call, _TIMEOUT_S)
    except Exception:
        raise Unavailable("Ray's head does not answer.") from None


class RayKeyValueStore:
    def __init__(self) -> None:
        self._table = InternalKeyValues(_NAMESPACE, _TIMEOUT_S)

    async def put(self, key: str, value: bytes, overwrite: bool = True) -> bool:
        return await _bounded(self._table.put(key.encode(), value, overwrite))

    async def read(self, prefix: str) -> dict[str, bytes]:
        while True:
            keys = await _bounded(self._table.keys(prefix.encode()))
            found = await _bounded(self._table.get(keys)) if keys else {}
            # If a key was deleted between the two calls, the key that replaces it may be missing from the list.
            if len(found) == len(keys):
                return {key.decode(): value for key, value in found.items()}

    async def delete(self, key: str) -> None:
        await _bounded(self._table.delete(key.encode()))
