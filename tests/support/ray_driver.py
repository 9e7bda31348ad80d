"""A Ray cluster on this machine, whose last node has a logical GPU. It follows config.yaml and writes state.json."""

import json
import sys
import time
from pathlib import Path

import ray
import yaml
from ray.cluster_utils import Cluster
from ray.serve._private.api import serve_start
from ray.serve.schema import ServeDeploySchema

folder, port, nodes = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
cluster = Cluster()
for is_last in [False] * (nodes - 1) + [True]:
    gpu_node = cluster.add_node(object_store_memory=10**8, include_dashboard=False, num_gpus=int(is_last))
ray.init(cluster.address, namespace="serve")
client = serve_start(http_options={"host": "127.0.0.1", "port": port}, proxy_location="HeadOnly")
deployed = None
while True:
    if (text := (folder / "config.yaml").read_text()) != deployed:
        client.deploy_apps(ServeDeploySchema.model_validate(yaml.safe_load(deployed := text)), _blocking=False)
    replicas = [
        {"deployment": name, "pid": replica["pid"], "on_gpu": replica["node_id"] == gpu_node.node_id}
        for application in client.get_serve_details()["applications"].values()
        for name, deployment in application["deployments"].items()
        for replica in deployment["replicas"]
        if replica["state"] == "RUNNING"
    ]
    (folder / "next").write_text(json.dumps(replicas))
    (folder / "next").replace(folder / "state.json")
    time.sleep(0.5)
