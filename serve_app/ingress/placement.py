"""Refusing a store that the Ingress replicas cannot share."""

import logging
import time

import ray
from ray import serve
from ray.serve.context import _get_global_client

from deployments.contracts.errors import SettingsError

logger = logging.getLogger("ray.serve")

_WAIT_S = 30


def _replica_nodes() -> dict[str, str | None]:
    context, client = serve.get_replica_context(), _get_global_client()
    assert client is not None
    # Serve has no public view of where replicas are.
    deployment = client.get_serve_details()["applications"][context.app_name]["deployments"][context.deployment]
    return {r["replica_id"]: r.get("node_id") for r in deployment["replicas"] if r["state"] != "STOPPING"}


def refuse_several_nodes(url: str) -> None:
    """For a replica that is starting with a SQLite store. Blocks."""
    if sum(node["Alive"] for node in ray.nodes()) == 1:
        return
    own = serve.get_replica_context().replica_id.unique_id
    deadline = time.monotonic() + _WAIT_S
    # Each waits until the controller knows its own node, so of two that start together the later sees both.
    while not (nodes := _replica_nodes()).get(own) and time.monotonic() < deadline:
        time.sleep(0.2)
    if len({ray.get_runtime_context().get_node_id(), *filter(None, nodes.values())}) > 1:
        raise SettingsError(
            f"Ingress runs on several nodes, and each would have its own copy of {url}, so a stored response would be "
            "found only now and then. Set `store` to a PostgreSQL URL, or to `off`."
        )
    logger.warning("The store %s is a file on this node. If Ingress moves to another, it stays behind.", url)
