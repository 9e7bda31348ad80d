import itertools
import os

import pytest

from tests.support import manifests
from tests.support.control_plane import ControlPlane
from tests.support.namespace import NODE, Namespace

# Lets a PodMonitor be applied, and checks none of its fields. BATON_TEST_PODMONITOR_CRD names the real definition.
ANY_PODMONITOR = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: podmonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: PodMonitor, plural: podmonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    rayservice, podmonitor = manifests.rayservice_crd(), os.environ.get("BATON_TEST_PODMONITOR_CRD")
    with ControlPlane(tmp_path_factory.mktemp("plane")) as plane:
        plane.kubectl("create", "--filename", rayservice.absolute())
        plane.kubectl("create", "--filename", os.path.realpath(podmonitor) if podmonitor else "-", text=ANY_PODMONITOR)
        kinds = {"rayservices.ray.io", "podmonitors.monitoring.coreos.com"}
        plane.wait_for(lambda: kinds <= set(plane.kubectl("api-resources", "--output=name").split()))
        plane.call("POST", "/api/v1/nodes", {"metadata": {"name": NODE}})
        yield plane


@pytest.fixture(scope="module")
def new_namespace(plane):
    numbers = itertools.count()
    return lambda: Namespace(plane, f"test-{next(numbers)}")
