"""A worker pod's `preStop` hook: has Serve move the work off this pod's Ray node, and ends when none is left.

It talks to Ray's head without joining the cluster, since a driver would end with the node that it waits for.
"""

import argparse
import asyncio
import os
import sys
import threading
import time
from collections.abc import Collection
from typing import Any

import psutil
from ray.exceptions import RayError

from deployments.runtime.ray_private import Head

_POLL_S = 1
_CALL_S = 5


def nodes_to_drain(node: bytes, actors: Collection[Any]) -> set[bytes]:
    """`node`, and that of each replica with a worker on it: Serve moves a replica only if its own node drains."""
    groups = {actor.placement_group_id for actor in actors if actor.node_id == node and actor.placement_group_id}
    replicas = (actor for actor in actors if actor.class_name.startswith("ServeReplica"))
    return {node} | {replica.node_id for replica in replicas if replica.placement_group_id in groups}


def has_clients(port: int) -> bool:
    return any(c.status == psutil.CONN_ESTABLISHED and c.laddr[1:] == (port,) for c in psutil.net_connections("tcp"))


class Drain:
    """The exchange with the head. It has a thread of its own, because Ray's client blocks while the head is away."""

    def __init__(self, address: str, pod: str, seconds: float) -> None:
        self._address, self._pod = address, pod
        self._deadline_ms = int((time.time() + seconds) * 1000)
        self._draining: set[bytes] = set()
        self.heard_at = time.monotonic()
        self.done = threading.Event()

    async def run(self) -> None:
        head = None
        while not self.done.is_set():
            try:
                head = head or Head(self._address, _CALL_S)
                if await self._is_empty(head):
                    self.done.set()
                self.heard_at = time.monotonic()
            except (RayError, ConnectionError) as error:
                print(f"Ray's head at {self._address} does not answer: {error}", file=sys.stderr)
            await asyncio.sleep(_POLL_S)

    async def _is_empty(self, head: Head) -> bool:
        """Replicas, vLLM's workers and the proxy are all actors. Serve ends the proxy after HAProxy's last reply."""
        own = head.node_of(self._pod)
        if own is None:
            return True
        self._drain(head, own)  # First, so that no actor arrives after the count.
        actors = await head.living_actors()
        for node in nodes_to_drain(own, actors):
            self._drain(head, node)
        return all(actor.node_id != own for actor in actors)

    def _drain(self, head: Head, node: bytes) -> None:
        if node not in self._draining:
            head.drain(node, self._deadline_ms)
            self._draining.add(node)
            print(f"Node {node.hex()} is draining.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m serve_app.cli.drain", description=__doc__)
    parser.add_argument("--seconds", type=float, required=True, help="how long the pod may still live")
    parser.add_argument("--without-head", type=float, required=True, help="seconds to wait for a head that is away")
    parser.add_argument("--port", type=int, default=8000, help="HAProxy's port")
    given = parser.parse_args()
    address, pod = os.environ.get("RAY_ADDRESS"), os.environ.get("RAY_CLOUD_INSTANCE_ID")
    if not address or not pod:
        parser.error("RAY_ADDRESS and RAY_CLOUD_INSTANCE_ID must be set, as KubeRay does in a Ray container.")

    drain = Drain(address, pod, given.seconds)
    threading.Thread(target=asyncio.run, args=[drain.run()], daemon=True).start()
    end = time.monotonic() + given.seconds
    while not drain.done.wait(_POLL_S):
        if time.monotonic() > end:
            sys.exit(f"The node still has work after {given.seconds:g} s.")
        # A deleted cluster loses its head first. Then nothing stops the replicas, which would hold their GPUs.
        if time.monotonic() - drain.heard_at > given.without_head and not has_clients(given.port):
            print("Ray's head is away, and no client is connected.")
            return
    print("The node is empty.")


if __name__ == "__main__":
    main()
