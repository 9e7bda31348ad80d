"""A Ray cluster on this machine, whose nodes stand for pods. It takes each pod's name and ports as JSON.

The front runs on the head. The model has the shape of a vLLM replica across nodes: the replica is on `first` and its
worker on `second`. `spare` joins last, and has room for both. A reply lasts until the file that it names exists.
"""

import asyncio
import json
import os
import sys
import time
from pathlib import Path

import ray
from ray import serve
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from starlette.responses import StreamingResponse

from serve_app.build.application import DRAIN_S
from serve_app.cli.cluster import free_ports

RESOURCES = {"head": {"front": 1}, "first": {"a": 1}, "second": {"b": 1}, "spare": {"a": 1, "b": 1}}


async def until_exists(file):
    while not await asyncio.to_thread(Path(file).exists):  # noqa: ASYNC110 - another process makes it
        await asyncio.sleep(0.1)


@ray.remote(num_cpus=0, resources={"b": 1})
class Worker:
    def pod(self):
        return os.environ["RAY_CLOUD_INSTANCE_ID"]


@serve.deployment(
    ray_actor_options={"num_cpus": 0, "resources": {"a": 1}},
    placement_group_bundles=[{"a": 1}, {"b": 1}],
    graceful_shutdown_timeout_s=DRAIN_S,
    graceful_shutdown_wait_loop_s=0.5,
)
class Model:
    def __init__(self):
        bundle = PlacementGroupSchedulingStrategy(ray.util.get_current_placement_group(), 1)
        self.worker = Worker.options(scheduling_strategy=bundle).remote()

    async def reply(self, file):
        yield f"{await self.worker.pod.remote()}\n"
        await until_exists(file)
        yield f"{await self.worker.pod.remote()}\n"


@serve.deployment(ray_actor_options={"num_cpus": 0, "resources": {"front": 1}})
class Services:
    def __init__(self, model):
        self.model = model.options(stream=True)

    async def reply(self, file):
        yield "head\n"
        await until_exists(file)
        yield "head\n"

    async def __call__(self, request):
        reply = self.model.reply.remote if request.url.path == "/model" else self.reply
        return StreamingResponse(reply(request.query_params["until"]))


def add(cluster, pod, ports):
    own = ("HAPROXY_STATS_PORT", "HAPROXY_METRICS_PORT")
    os.environ.update({f"RAY_SERVE_{name}": str(port) for name, port in zip(own, free_ports(2), strict=True)})
    os.environ.update(RAY_CLOUD_INSTANCE_ID=pod, RAY_SERVE_WORKER_PROXY_HTTP_PORT=str(ports["serve"]))
    return cluster.add_node(
        num_cpus=0,
        resources=RESOURCES[pod],
        object_store_memory=10**8,
        include_dashboard=False,
        dashboard_agent_listen_port=ports["agent"],
    )


def main(pods):
    cluster = Cluster()
    for pod in ("head", "first", "second"):
        add(cluster, pod, pods[pod])
    ray.init(cluster.address, namespace="serve")
    serve.start(proxy_location="EveryNode", http_options={"host": "127.0.0.1", "port": pods["head"]["serve"]})
    serve.run(Services.bind(Model.bind()))
    add(cluster, "spare", pods["spare"])
    gcs = cluster.head_node.all_processes["gcs_server"][0].process.pid
    print(f"The head is at {cluster.address}, in process {gcs}.", flush=True)
    time.sleep(600)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
