"""The pods' probes and `preStop` hook, against four real Ray nodes and their HAProxies. The tests run in order."""

import json
import os
import re
import secrets
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import httpx2
import psutil
import pytest

from serve_app.cli.cluster import free_ports
from serve_app.settings.environment import fast_path
from tests.support import kuberay, manifests
from tests.support.programs import program
from tests.support.server import BIN, ROOT, Server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Ray ships HAProxy only for Linux")


def pre_stop():
    return manifests.ray_container("kimi", "gpu")["lifecycle"]["preStop"]["exec"]["command"]


class Pods:
    def __init__(self, folder, stack):
        program("wget")
        self.folder, self.stack, free = folder, stack, iter(free_ports(8))
        self.ports = {pod: {"serve": next(free), "agent": next(free)} for pod in ("head", "first", "second", "spare")}
        self.env = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_gcs_rpc_server_reconnect_timeout_s": "600",  # As KubeRay sets it.
            "RAY_SERVE_PROXY_MIN_DRAINING_PERIOD_S": "1",
        }
        command = [sys.executable, "-m", "tests.support.ray_pods", json.dumps(self.ports)]
        self.server = stack.enter_context(Server.on_plain_ray(command, 0, fast_path() | self.env))
        stack.callback(self.server.process.kill)  # Without a head, a driver's orderly exit takes long.
        stack.callback(self.server.processes)
        self.server.wait_for(lambda: "The head is at" in self.server.log)
        self.address, gcs = re.search(r"The head is at (\S+), in process (\d+)", self.server.log).groups()
        self.gcs = psutil.Process(int(gcs))
        self.server.wait_for(lambda: self.passes_kuberays_probe("first"))

    def hook(self, pod, *more):
        own = {"RAY_ADDRESS": self.address, "RAY_CLOUD_INSTANCE_ID": pod, "PATH": f"{BIN}:{os.environ['PATH']}"}
        command = [*pre_stop(), f"--port={self.ports[pod]['serve']}", *more]
        hook = subprocess.Popen(command, cwd=ROOT, env=os.environ | self.env | own, stdout=subprocess.PIPE, text=True)
        self.stack.enter_context(hook)
        self.stack.callback(hook.kill)
        return hook

    def passes_kuberays_probe(self, pod):
        command = kuberay.WORKER_PROBE.format(**self.ports[pod])
        return subprocess.run(["bash", "-c", command], capture_output=True).returncode == 0

    def passes_kimis_probe(self, pod):
        probe = manifests.ray_container("kimi", "gpu")["readinessProbe"]
        assert probe["httpGet"]["port"] == kuberay.AGENT_PORT
        url = f"http://127.0.0.1:{self.ports[pod]['agent']}{probe['httpGet']['path']}"
        try:
            return httpx2.get(url, timeout=probe["timeoutSeconds"], trust_env=False).is_success
        except httpx2.TransportError:
            return False

    @contextmanager
    def reply(self, pod, path):
        """Open through `pod`'s HAProxy. Gives the pod that makes it, and must then end whole."""
        file = self.folder / secrets.token_hex(4)
        url = f"http://127.0.0.1:{self.ports[pod]['serve']}{path}"
        with httpx2.stream("GET", url, params={"until": str(file)}, timeout=60, trust_env=False) as response:
            lines = response.raise_for_status().iter_lines()
            yield (maker := next(lines))
            file.touch()
            assert list(lines) == [maker]

    def worker(self):
        with self.reply("head", "/model") as maker:
            return maker


@pytest.fixture(scope="module")
def pods(tmp_path_factory):
    pre_stop()  # Skips before the cluster starts.
    with ExitStack() as stack:
        yield Pods(tmp_path_factory.mktemp("replies"), stack)


def last_words(hook):
    words = hook.communicate(timeout=120)[0]
    assert hook.returncode == 0
    return words.splitlines()[-1]


def test_a_pod_with_only_workers_passes_kimis_probe_but_not_kuberays(pods):
    pods.server.wait_for(lambda: pods.passes_kimis_probe("first") and pods.passes_kimis_probe("second"), 60)
    assert pods.passes_kuberays_probe("first")
    assert not pods.passes_kuberays_probe("second")


def test_evicted_pods_wait_for_a_replica_across_nodes_and_for_haproxy(pods):
    with pods.reply("first", "/front"):
        with pods.reply("head", "/model") as maker:
            assert maker == "second"
            second = pods.hook("second")
            pods.server.wait_for(lambda: pods.worker() == "spare", 120)
            first = pods.hook("first")
            assert not pods.passes_kuberays_probe("first")
            assert second.poll() is None
        assert last_words(second) == "The node is empty."
        time.sleep(7)  # Serve looks every 5 s whether a proxy has drained.
        assert first.poll() is None
    assert last_words(first) == "The node is empty."
    pods.server.wait_for(lambda: not pods.passes_kimis_probe("second"), 60)


def test_a_pod_whose_node_has_ended_goes_at_once(pods):
    assert last_words(pods.hook("second")) == "The node is empty."


def test_without_a_head_a_pod_stays_ready_and_waits_only_for_its_clients(pods):
    pods.server.wait_for(lambda: pods.passes_kuberays_probe("spare"), 60)
    with pods.reply("spare", "/model"):
        earlier = pods.hook("head", "--without-head=4")  # This one has reached the head, and its replica has no room.
        assert earlier.stdout.readline().endswith("is draining.\n")
        pods.gcs.kill()
        hook = pods.hook("spare", "--without-head=1")
        time.sleep(5)
        assert pods.passes_kuberays_probe("spare")
        assert pods.passes_kimis_probe("spare")
        assert hook.poll() is None
    assert last_words(hook) == last_words(earlier) == "Ray's head is away, and no client is connected."


def test_the_hook_names_the_variables_that_it_lacks():
    ended = subprocess.run([sys.executable, *pre_stop()[1:]], cwd=ROOT, env={}, capture_output=True, text=True)
    assert ended.returncode == 2
    assert "RAY_ADDRESS and RAY_CLOUD_INSTANCE_ID must be set" in ended.stderr
