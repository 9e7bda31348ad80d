"""The manifests, and the pods and services that KubeRay would make of them, on a real API server."""

import re
import shlex
from functools import cache

import pytest

from tests.support import kuberay, manifests
from tests.support.control_plane import RefusedError
from tests.support.server import ROOT

each_manifest = pytest.mark.parametrize("name", manifests.NAMES)


def rayservice(namespace):
    """As the API server stores it: with its defaults, and without any field that it dropped."""
    return namespace.list("rayservices", "/apis/ray.io/v1")["baton"]


@pytest.fixture(scope="module")
def applied(new_namespace):
    def apply(name):
        namespace = new_namespace()
        namespace.apply(manifests.text(name))
        return namespace

    return apply


@pytest.fixture(scope="module")
def running(applied):
    """Shared among the tests, so none may evict a pod."""

    @cache
    def run(name):
        namespace = applied(name)
        for pod in kuberay.pods(rayservice(namespace)):
            namespace.run(pod)
        return namespace

    return run


@each_manifest
def test_restricted_admits_every_pod_with_what_kuberay_adds(running, name):
    pods = running(name).list("pods")
    containers = {
        pod: [container["name"] for container in found["spec"].get("initContainers", []) + found["spec"]["containers"]]
        for pod, found in pods.items()
    }
    assert containers["head"] == ["ray-head", "autoscaler"]
    assert containers["cpu-0"] == containers["gpu-0"] == ["wait-gcs-ready", "ray-worker"]
    assert containers["redis-cleanup"] == ["ray-head"]
    assert {pod["spec"]["restartPolicy"] for pod in pods.values()} == {"Never"}  # As the autoscaler needs.


@each_manifest
def test_the_services_reach_the_pods_that_have_a_proxy(running, name):
    namespace = running(name)
    head, serve = map(namespace.expose, kuberay.services(rayservice(namespace)))
    assert head == {"head"}
    assert serve == ({"cpu-0", "cpu-1"} if name == "kimi" else {"cpu-0", "cpu-1", "gpu-0"})


@each_manifest
def test_each_selector_finds_its_pods_and_no_other(running, name):
    namespace = running(name)
    pods = namespace.list("pods")
    cpu, gpu = ({pod for pod in pods if pod.startswith(group)} for group in ("cpu", "gpu"))

    def selected(selector):
        assert selector.keys() == {"matchLabels"}
        return namespace.list("pods", labels=selector["matchLabels"]).keys()

    budgets = namespace.list("poddisruptionbudgets", "/apis/policy/v1")
    found = {budget: selected(given["spec"]["selector"]) for budget, given in budgets.items()}
    assert found == {"baton-cpu": cpu, "baton-gpu": gpu}
    [spread] = pods["cpu-0"]["spec"]["topologySpreadConstraints"]
    assert selected(spread["labelSelector"]) == cpu
    monitor = namespace.list("podmonitors", "/apis/monitoring.coreos.com/v1")["baton"]["spec"]
    assert selected(monitor["selector"]) == {"head"}
    ports = {port["name"]: port["containerPort"] for port in pods["head"]["spec"]["containers"][0]["ports"]}
    assert [ports[endpoint["port"]] for endpoint in monitor["podMetricsEndpoints"]] == [8000]


def secrets_named(value):
    """Each as its name and a key, or None for all keys."""
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        if key in ("secret", "secretRef", "secretKeyRef", "credentials"):
            yield inner.get("name") or inner["secretName"], inner.get("key")
        elif isinstance(inner, dict | list):
            yield from secrets_named(inner)


def test_the_docs_commands_make_every_secret_that_the_manifests_name(running, tmp_path):
    namespace, docs = running(manifests.EXAMPLE), (ROOT / "docs" / "kubernetes.md").read_text()
    (tmp_path / "api-keys").write_text("key\n")
    for command in re.findall(r"^kubectl (create secret .*)", docs, re.MULTILINE):
        namespace.kubectl(*shlex.split(command.replace("--from-file=", f"--from-file={tmp_path}/")))
    made = {(name, key) for name, secret in namespace.list("secrets").items() for key in [None, *secret["data"]]}
    named = {pair for name in manifests.NAMES for pair in secrets_named(manifests.documents(name))}
    keys_file = manifests.one(manifests.EXAMPLE, "ConfigMap")["data"]["BATON_API_KEYS_FILE"]
    assert named | {("baton-keys", keys_file.removeprefix("/keys/"))} <= made
    assert {name for name, _ in named} == {name for name, _ in made}


def test_the_docs_example_sets_the_image_and_the_hosts(running):
    namespace = running(manifests.EXAMPLE)
    images = {container["image"] for pod in namespace.list("pods").values() for container in pod["spec"]["containers"]}
    assert images == {"REGISTRY/baton:1"}
    assert namespace.list("configmaps")["baton-environment"]["data"]["PGHOST"] == "db.example"
    redis = rayservice(namespace)["spec"]["rayClusterConfig"]["gcsFaultToleranceOptions"]
    assert redis["redisAddress"] == "redis.example:6379"


def test_the_last_pod_of_a_group_cannot_be_evicted(applied):
    namespace = applied("base")
    for pod in kuberay.pods(rayservice(namespace)):
        namespace.run(pod)
    assert [namespace.evict(pod) for pod in ("cpu-0", "cpu-1", "gpu-0")] == [True, False, False]


def test_kimi_gives_up_a_pod_only_while_another_replica_is_whole(applied):
    namespace = applied("kimi")
    pods = [kuberay.worker(rayservice(namespace), "gpu", number) for number in range(4)]
    for pod in pods[:2]:
        namespace.run(pod)
    assert [namespace.evict(pod) for pod in ("gpu-0", "gpu-1")] == [False, False]
    for pod in pods[2:]:
        namespace.run(pod)
    assert [namespace.evict(f"gpu-{number}") for number in range(4)] == [True, False, False, False]


# The rest shows that the checks above can fail.


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("preStop:", "preStopp:", "unknown field .*preStopp"),
        ("version: v2", "version: v3", 'Unsupported value: "v3"'),
        ("minAvailable:", "minAvailible:", "unknown field .*minAvailible"),
    ],
)
def test_a_wrong_field_is_refused(new_namespace, right, wrong, complaint):
    with pytest.raises(RefusedError, match=complaint):
        new_namespace().apply(manifests.text("base").replace(right, wrong))


def test_a_container_without_its_security_context_is_refused(new_namespace):
    namespace, service = new_namespace(), manifests.one("base", "RayService")
    config = service["spec"]["rayClusterConfig"]
    del config["autoscalerOptions"]["securityContext"]
    with pytest.raises(RefusedError, match=r'violates PodSecurity "restricted:latest".*container "autoscaler"'):
        namespace.run(kuberay.head(service))
    del config["workerGroupSpecs"][0]["template"]["spec"]["containers"][0]["securityContext"]
    with pytest.raises(RefusedError, match='containers "wait-gcs-ready", "ray-worker"'):
        namespace.run(kuberay.worker(service, "cpu", 0))


def test_a_name_label_on_the_head_and_a_numbered_port_misdirect_the_services(new_namespace):
    namespace, service = new_namespace(), manifests.one("kimi", "RayService")
    del service["spec"]["serveService"]
    service["spec"]["rayClusterConfig"]["headGroupSpec"]["template"]["metadata"]["labels"] |= {
        "app.kubernetes.io/name": "baton"
    }
    for pod in kuberay.pods(service):
        namespace.run(pod)
    assert list(map(namespace.expose, kuberay.services(service))) == [set(), {"cpu-0", "cpu-1", "gpu-0", "gpu-1"}]


def test_a_pod_that_is_not_ready_has_no_protection(applied):
    namespace = applied("base")
    for number, ready in enumerate([True, False]):
        namespace.run(kuberay.worker(rayservice(namespace), "gpu", number), ready)
    assert [namespace.evict(pod) for pod in ("gpu-0", "gpu-1")] == [False, True]
