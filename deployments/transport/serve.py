"""Channels on Ray Serve: how a replica announces its port, and how a caller finds the replicas behind a handle."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from ray.util import get_node_ip_address

from deployments.contracts.errors import Unavailable
from deployments.runtime import ray_private
from deployments.runtime.process import tune_process
from deployments.telemetry import tracing
from deployments.transport import tcp
from deployments.transport.pool import Endpoint, Replica
from deployments.transport.server import ChannelServer
from deployments.transport.slots import Limits

logger = logging.getLogger("ray.serve")

_ENDPOINT = "baton_channel"
"""The key of a replica's endpoint in its Serve metadata."""


class ReplicaLimits:
    """Gives this replica's limits, which an operator can change while it runs."""

    def __init__(self) -> None:
        self._watcher = ray_private.watch_request_limits(self._set)

    def __call__(self) -> Limits:
        return self._limits

    def _set(self, max_ongoing_requests: int, max_queued_requests: int) -> None:
        self._limits = Limits(max_ongoing_requests, max_queued_requests)


class ChannelDeployment:
    """The base class of the deployments that are called over channels."""

    _listener: asyncio.Server | None = None  # Serve calls `__del__` even if the constructor failed.

    async def listen(self, server: ChannelServer) -> None:
        """The constructor's last step."""
        self._server = server
        self._host = get_node_ip_address()
        self._listener = await tcp.listen(self._host, server.accept)
        self._port = self._listener.sockets[0].getsockname()[1]
        tracing.provider()
        tune_process()

    async def drain(self) -> None:
        """Return once the replica's calls have ended."""
        await self._server.drain()

    async def close(self) -> None:
        """Release what the replica holds. Its calls have ended."""

    async def ping(self) -> None:
        """The only method that is called through the handle: see `ServeDeployment.demand_replica`."""

    async def record_replica_metadata(self) -> dict[str, Any]:
        return {_ENDPOINT: {"host": self._host, "port": self._port, "secret": self._server.secret.hex()}}

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {ray_private.ONGOING_REQUESTS_METRIC: self._server.slots.take_mean()}

    async def __del__(self) -> None:
        """Serve waits for this for up to `graceful_shutdown_timeout_s`, after it has told callers of the change."""
        listener, self._listener = self._listener, None
        if listener:
            listener.close()
            await self.drain()
            await self.close()


class ServeDeployment:
    """The deployment behind a handle, as a `ChannelPool` needs it."""

    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._handle = handle

    def watch(self, on_change: Callable[[dict[str, Replica]], None]) -> None:
        def report(running: list[ray_private.RunningReplica]) -> None:
            on_change({r.id: Replica(_endpoint(r.metadata), r.max_ongoing_requests, r.routing_stats) for r in running})

        self._watcher = ray_private.watch_replicas(self._handle, report)

    async def connect(self, endpoint: Endpoint, protocol: asyncio.Protocol) -> None:
        await tcp.connect(endpoint.host, endpoint.port, protocol)

    async def demand_replica(self) -> None:
        response: Any = self._handle.ping.remote()
        try:
            await response
        except (BackPressureError, DeploymentUnavailableError):
            raise Unavailable("The next stage is overloaded, or could not start.") from None
        except Exception as error:  # The replica has just died, and the pool will ask again.
            logger.info("A call to another replica failed: %s", type(error).__name__)
        finally:
            with suppress(Exception):  # If Serve routes in a thread of its own, this raises the call's error again.
                response.cancel()


def _endpoint(metadata: dict[str, Any]) -> Endpoint | None:
    found = metadata.get(_ENDPOINT)
    return Endpoint(found["host"], found["port"], bytes.fromhex(found["secret"])) if found else None
