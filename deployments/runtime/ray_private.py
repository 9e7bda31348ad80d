"""Every use of an interface that Ray does not make public. They are the reason why Ray's minor version is pinned.

`tests/runtime/test_ray_private.py` names whichever of them a new Ray has changed, and fails if another module uses one.
Each function imports what it needs, so that importing this module does not import Ray.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from ray.serve.handle import DeploymentHandle
    from ray.serve.schema import ServeDeploySchema

ONGOING_REQUESTS_METRIC = "running_requests"
"""A replica that reports an autoscaling metric of this name replaces Serve's own count of its requests."""
_STATUS_TIMEOUT_S = 5


class RunningReplica(NamedTuple):
    id: str
    metadata: dict[str, Any]
    max_ongoing_requests: int
    routing_stats: dict[str, Any]


def _watch(topic: str, deployment_id: Any, on_change: Callable[[Any], None]) -> object:
    from ray.serve._private.long_poll import LongPollClient, LongPollNamespace

    listeners: Any = {(LongPollNamespace[topic], deployment_id): on_change}
    return LongPollClient(_client()._controller, listeners, asyncio.get_running_loop(), f"baton:{deployment_id}")


def watch_replicas(handle: "DeploymentHandle[Any]", on_change: Callable[[list[RunningReplica]], None]) -> object:
    """Follow a deployment's running replicas as Serve's own routers do. Keep the result for as long as it is needed."""

    def report(targets: Any) -> None:
        on_change(
            [
                RunningReplica(r.replica_id.unique_id, r.replica_metadata, r.max_ongoing_requests, r.routing_stats)
                for r in targets.running_replicas
            ]
        )

    return _watch("DEPLOYMENT_TARGETS", handle.deployment_id, report)


def watch_request_limits(on_change: Callable[[int, int], None]) -> object:
    """Report this replica's `max_ongoing_requests` and `max_queued_requests` at once, and after each change."""
    from ray import serve

    def report(config: Any) -> None:
        on_change(config.max_ongoing_requests, config.max_queued_requests)

    context = serve.get_replica_context()
    report(context._deployment_config)
    return _watch("DEPLOYMENT_CONFIG", context.replica_id.deployment_id, report)


def unchecked_handle(deployment: str, application: str | None) -> "DeploymentHandle[Any]":
    """A handle that is made without a blocking call to the controller, which may be down."""
    from ray import serve

    return serve.get_deployment_handle(deployment, application, _check_exists=False)


def _client() -> Any:
    from ray.serve.context import _get_global_client

    return _get_global_client()


async def serve_details() -> dict[str, Any]:
    """All applications with their configs and replicas. The public `serve.status` blocks, and leaves those out."""
    details: dict[str, Any] = await _client()._controller.get_serve_instance_details.remote()
    return details


async def is_scaling_down(application: str, deployment: str) -> bool:
    """Whether Serve is reducing a deployment's replicas, and keeps some. False if the controller does not tell."""
    try:
        async with asyncio.timeout(_STATUS_TIMEOUT_S):
            found = (await serve_details())["applications"][application]["deployments"][deployment]
    except Exception as error:  # The controller is down, or the application has been deleted.
        logging.getLogger("ray.serve").info("Serve does not tell why this replica is stopped: %r", error)
        return False
    return bool(found["status"] == "DOWNSCALING" and found["target_num_replicas"])


class ServeInstance:
    """Deploys a config as `serve run` does. No public function applies a config's per-deployment overrides.

    Its methods stay safe after Ray has stopped, when Serve's public functions would start a new cluster.
    """

    def __init__(self, config: "ServeDeploySchema") -> None:
        from ray.serve._private.api import serve_start

        self._client = serve_start(
            http_options=config.http_options.model_dump(),
            proxy_location=config.proxy_location,
            grpc_options=config.grpc_options.model_dump(),
            global_tracing_config=config.tracing_config,
            controller_options=config.controller_options,
        )
        self._client.deploy_apps(config, _blocking=False)

    def start_deleting(self, applications: list[str]) -> None:
        self._client.delete_apps(applications, blocking=False)

    def has_applications(self) -> bool:
        return bool(self._client.get_serve_details()["applications"])


def _worker() -> Any:
    from ray._private.worker import global_worker

    return global_worker


def logs_folder() -> str:
    return str(_worker().node.get_logs_dir_path())


def are_node_processes_alive() -> bool:
    """Whether all the processes that `ray.init` started are running."""
    return bool(_worker().node.remaining_processes_alive())


def worker_output_file() -> str | None:
    """Where this worker's standard output goes, and that of its child processes."""
    return _worker().get_out_file_path() or None


class InternalKeyValues:
    """One namespace of the key-value table on Ray's head. Ray's public wrappers block the event loop."""

    def __init__(self, namespace: bytes, timeout_s: float) -> None:
        from ray.experimental.internal_kv import internal_kv_get_gcs_client

        self._client = internal_kv_get_gcs_client()
        self._options = namespace, timeout_s

    async def put(self, key: bytes, value: bytes, overwrite: bool) -> bool:
        return bool(await self._client.async_internal_kv_put(key, value, overwrite, *self._options))

    async def keys(self, prefix: bytes) -> list[bytes]:
        return list(await self._client.async_internal_kv_keys(prefix, *self._options))

    async def get(self, keys: list[bytes]) -> dict[bytes, bytes]:
        return dict(await self._client.async_internal_kv_multi_get(keys, *self._options))

    async def delete(self, key: bytes) -> None:
        await self._client.async_internal_kv_del(key, False, *self._options)


class Head:
    """Ray's head, for a process that has not joined the cluster."""

    def __init__(self, address: str, timeout_s: float) -> None:
        from ray._raylet import GcsClient  # type: ignore[attr-defined]

        self._client = GcsClient(address=address)
        self._timeout_s = timeout_s

    def node_of(self, instance_id: str) -> bytes | None:
        from ray.core.generated.gcs_pb2 import GcsNodeInfo  # type: ignore[attr-defined]

        nodes = self._client.get_all_node_info(timeout=self._timeout_s, state_filter=GcsNodeInfo.ALIVE).values()
        return next((node.node_id for node in nodes if node.instance_id == instance_id), None)

    async def living_actors(self) -> list[Any]:
        """Each has a `node_id`, a `placement_group_id` and a `class_name`."""
        actors = await self._client.async_get_all_actor_info(actor_state_name="ALIVE", timeout=self._timeout_s)
        return list(actors.values())

    def drain(self, node: bytes, deadline_ms: int) -> None:
        from ray.core.generated import autoscaler_pb2

        reason = autoscaler_pb2.DRAIN_NODE_REASON_PREEMPTION  # type: ignore[attr-defined]  # Ray cannot refuse it.
        self._client.drain_node(node.hex(), reason, "eviction", deadline_ms, timeout=self._timeout_s)
