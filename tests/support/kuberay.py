"""What KubeRay 1.7's operator makes of a RayService, as far as admission and selectors can tell.

Written from a reading of `common/pod.go`, `common/service.go` and `buildRedisCleanupJob` in its `controllers/ray`.
Commands, variables and default probes are left out. Read those again when the manifests move to another release.
"""

from copy import deepcopy

CLUSTER = "baton-abcde"
AGENT_PORT = 52365
WORKER_PROBE = " && ".join(
    f"wget --tries 1 -T 2 -q -O- http://localhost:{place} | grep success"
    for place in ("{agent}/api/local_raylet_healthz", "{serve}/-/healthz")
)
"""The readiness probe of a worker whose template has none."""


def _own_labels(node_type):
    return {
        "ray.io/cluster": CLUSTER,
        "ray.io/node-type": node_type,
        "ray.io/identifier": f"{CLUSTER}-{node_type}",
        "app.kubernetes.io/name": "kuberay",
        "app.kubernetes.io/created-by": "kuberay-operator",
    }


def _only(holder, *keys):
    return {key: deepcopy(holder[key]) for key in keys if key in holder}


def _mount_empty(spec, container, name, path, **options):
    mounts, volumes = container.setdefault("volumeMounts", []), spec.setdefault("volumes", [])
    if all(mount["mountPath"] != path for mount in mounts):
        mounts.append({"name": name, "mountPath": path})
        if all(volume["name"] != name for volume in volumes):
            volumes.append({"name": name, "emptyDir": options})


def _pod(config, template, name, node_type, group):
    spec, serves = deepcopy(template["spec"]), node_type == "worker"
    forced = {"ray.io/group": group, "ray.io/is-ray-node": "yes", "ray.io/serve": str(serves).lower()}
    ray = spec["containers"][0]
    if serves:
        waiting = {"name": "wait-gcs-ready"} | _only(ray, "image", "securityContext", "env", "volumeMounts")
        spec.setdefault("initContainers", []).append(waiting)
    ray.setdefault("ports", []).append({"name": "metrics", "containerPort": 8080})
    _mount_empty(spec, ray, "shared-mem", "/dev/shm", medium="Memory")
    if config.get("autoscalerOptions", {}).get("version") == "v2":
        spec["restartPolicy"] = "Never"
    metadata = {"name": name, "labels": _own_labels(node_type) | template["metadata"]["labels"] | forced}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def head(service):
    config = service["spec"]["rayClusterConfig"]
    pod = _pod(config, config["headGroupSpec"]["template"], "head", "head", "headgroup")
    if config.get("enableInTreeAutoscaling"):
        spec, given = pod["spec"], _only(config.get("autoscalerOptions", {}), "image", "securityContext")
        spec["containers"].append({"name": "autoscaler", "image": spec["containers"][0]["image"]} | given)
        for container in (spec["containers"][0], spec["containers"][-1]):
            _mount_empty(spec, container, "ray-logs", "/tmp/ray")
    return pod


def worker(service, group, number):
    config = service["spec"]["rayClusterConfig"]
    template = next(found["template"] for found in config["workerGroupSpecs"] if found["groupName"] == group)
    return _pod(config, template, f"{group}-{number}", "worker", group)


def redis_cleanup(service):
    """The pod of the job that runs once a cluster is deleted."""
    pod = head(service)
    pod["metadata"]["name"] = pod["metadata"]["labels"]["ray.io/node-type"] = "redis-cleanup"
    pod["spec"] |= {"containers": pod["spec"]["containers"][:1], "restartPolicy": "Never"}
    return pod


def pods(service):
    """Those that a cluster starts with, and the one that follows it."""
    groups = service["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    workers = [worker(service, group["groupName"], n) for group in groups for n in range(group["replicas"])]
    return [head(service), *workers, redis_cleanup(service)]


def services(service):
    """The RayService's two. The head's ignores what the template does to KubeRay's labels."""
    ports = [{"name": p["name"], "port": p["containerPort"]} for p in head(service)["spec"]["containers"][0]["ports"]]
    given = service["spec"].get("serveService", {}).get("spec", {})
    by_name = {port["name"]: port for port in given.get("ports", [])}
    specs = {
        "head": {"selector": _own_labels("head"), "ports": ports, "clusterIP": "None"},
        "serve": given
        | {
            "selector": {"ray.io/cluster": CLUSTER, "ray.io/serve": "true"},
            "ports": [by_name.get("serve", port) for port in ports if port["name"] == "serve"],
        },
    }
    name = service["metadata"]["name"]
    return [
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": f"{name}-{role}-svc"}, "spec": spec}
        for role, spec in specs.items()
    ]
