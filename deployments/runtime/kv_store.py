"""Where replicas leave small notes for each other: the key-value table of Ray's head. It needs no process of ours."""

import asyncio
from collections.abc import Awaitable
from typing import Any, Protocol
from urllib.parse import quote

from deployments.contracts.errors import Unavailable

_NAMESPACE = b"baton"
_TIMEOUT_S = 3


def folder(*parts: str) -> str:
    return "".join(f"{quote(part, safe='')}/" for part in parts)


class KeyValueStore(Protocol):
    """Every failure is an `Unavailable`."""

    async def put(self, key: str, value: bytes, overwrite: bool = True) -> bool:
        """Whether the key is new."""

    async def read(self, prefix: str) -> dict[str, bytes]: ...

    async def delete(self, key: str) -> None: ...


async def _bounded(call: Awaitable[Any]) -> Any:
    try:
        return await asyncio.wait_for(call, _TIMEOUT_S)
    except Exception:
        raise Unavailable("Ray's head does not answer.") from None


class RayKeyValueStore:
    def __init__(self) -> None:
        from ray.experimental.internal_kv import internal_kv_get_gcs_client

        self._client = internal_kv_get_gcs_client()

    async def put(self, key: str, value: bytes, overwrite: bool = True) -> bool:
        call = self._client.async_internal_kv_put(key.encode(), value, overwrite, _NAMESPACE, _TIMEOUT_S)
        return bool(await _bounded(call))

    async def read(self, prefix: str) -> dict[str, bytes]:
        while True:
            keys = await _bounded(self._client.async_internal_kv_keys(prefix.encode(), _NAMESPACE, _TIMEOUT_S))
            found = (
                await _bounded(self._client.async_internal_kv_multi_get(keys, _NAMESPACE, _TIMEOUT_S)) if keys else {}
            )
            if len(found) == len(keys):  # Or else one was deleted meanwhile, and what replaces it may be missing.
                return {key.decode(): value for key, value in found.items()}

    async def delete(self, key: str) -> None:
        await _bounded(self._client.async_internal_kv_del(key.encode(), False, _NAMESPACE, _TIMEOUT_S))
