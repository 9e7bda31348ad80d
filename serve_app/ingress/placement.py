"""Refusing a store that the Ingress replicas cannot share."""

import asyncio
import logging
import time

import ray
from ray import serve

from deployments.contracts.errors import SettingsError
from deployments.runtime.ray_private import serve_details

logger = logging.getLogger("ray.serve")

_WAIT_S = 30


async def _replica_nodes() -> dict[str, str | None]:
    context = serve.get_replica_context()
    deployment = (await serve_details())["applications"][context.app_name]["deployments"][context.deployment]
    return {r["replica_id"]: r.get("node_id") for r in deployment["replicas"] if r["state"] != "STOPPING"}


async def refuse_several_nodes(url: str) -> None:
    """A replica that starts with a SQLite store calls this, since a file is visible on only one node."""
    if sum(node["Alive"] for node in ray.nodes()) == 1:
        return
    own = serve.get_replica_context().replica_id.unique_id
    deadline = time.monotonic() + _WAIT_S
    # Wait until the controller knows this replica's node. If two replicas start together, the later then sees both.
    while not (nodes := await _replica_nodes()).get(own) and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.2)
    if len({ray.get_runtime_context().get_node_id(), *filter(None, nodes.values())}) > 1:
        raise SettingsError(
            f"Ingress runs on several nodes, and each would have its own copy of {url}, so a stored response would be "
            "found only now and then. Set `store` to a PostgreSQL URL, or to `off`."
        )
    logger.warning("The store %s is a file on this node. If Ingress moves to another, it stays behind.", url)
