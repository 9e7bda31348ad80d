"""A namespace that enforces the `restricted` Pod Security level, where the tests play KubeRay and the kubelet."""

import itertools

from tests.support.control_plane import RefusedError

NODE = "node"


class Namespace:
    def __init__(self, plane, name):
        self.plane, self.name = plane, name
        self._core, self._hosts = f"/api/v1/namespaces/{name}", itertools.count(1)
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        plane.wait_for(lambda: self.list("serviceaccounts"))

    def kubectl(self, *arguments, text=None):
        return self.plane.kubectl(f"--namespace={self.name}", *arguments, text=text)

    def apply(self, text):
        self.kubectl("apply", "--validate=strict", "--filename=-", text=text)

    def list(self, kind, api="/api/v1", labels=None):
        selector = ",".join(f"{key}={value}" for key, value in (labels or {}).items())
        found = self.plane.call("GET", f"{api}/namespaces/{self.name}/{kind}", labelSelector=selector)["items"]
        return {item["metadata"]["name"]: item for item in found}

    def run(self, pod, ready=True):
        """Submit the pod, and report it as running, at an address that is reserved for examples."""
        self.plane.call("POST", f"{self._core}/pods", pod | {"spec": pod["spec"] | {"nodeName": NODE}})
        conditions = [{"type": "Ready", "status": str(ready)}]
        status = {"phase": "Running", "podIP": f"192.0.2.{next(self._hosts)}", "conditions": conditions}
        self.plane.call("PATCH", f"{self._core}/pods/{pod['metadata']['name']}/status", {"status": status})

    def expose(self, service):
        """Submit the service. Gives the pods to which Kubernetes would send its port 8000."""
        self.plane.call("POST", f"{self._core}/services", service)
        selected = self.list("pods", labels=service["spec"]["selector"])
        own = {"kubernetes.io/service-name": service["metadata"]["name"]}

        def endpoints():
            for part in self.list("endpointslices", "/apis/discovery.k8s.io/v1", own).values():
                ports = [port["port"] for port in part["ports"] or []]
                yield from ((end, 8000 in ports) for end in part["endpoints"] or [])

        self.plane.wait_for(lambda: {end["targetRef"]["name"] for end, _ in endpoints()} == selected.keys())
        return {end["targetRef"]["name"] for end, has_port in endpoints() if has_port and end["conditions"]["ready"]}

    def _budgets_are_current(self):
        for budget in self.list("poddisruptionbudgets", "/apis/policy/v1").values():
            pods = self.list("pods", labels=budget["spec"]["selector"]["matchLabels"]).values()
            living = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
            ready = sum(c["status"] == "True" for pod in living for c in pod["status"]["conditions"])
            counted = budget["status"].get("observedGeneration"), budget["status"]["currentHealthy"]
            if counted != (budget["metadata"]["generation"], ready):
                return False
        return True

    def evict(self, name):
        """Whether the budgets allowed it."""
        self.plane.wait_for(self._budgets_are_current)
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        try:
            self.plane.call("POST", f"{self._core}/pods/{name}/eviction", eviction)
        except RefusedError as error:
            if "disruption budget" not in str(error):
                raise
            return False
        return True
