"""The Kubernetes manifests, rendered, and the schema that they must fit."""

import os
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest
import yaml

from tests.support.models import REFERENCE_MODELS
from tests.support.programs import program
from tests.support.server import ROOT

FOLDERS = {file.parent.name: file.parent for file in sorted((ROOT / "k8s").rglob("kustomization.yaml"))}
EXAMPLE = "example"
"""The overlay in docs/kubernetes.md."""
NAMES = [*FOLDERS, EXAMPLE]


def rayservice_crd():
    file = REFERENCE_MODELS.parent / "kuberay" / "ray.io_rayservices.yaml"
    if not file.is_file():
        give_up = pytest.fail if os.environ.get("BATON_TEST_PROGRAMS") == "required" else pytest.skip
        give_up("needs KubeRay's schema: see BATON_TEST_MODELS in docs/development.md")
    return file


def _kustomize(folder):
    tool = program("kustomize", "kubectl")
    return subprocess.check_output([tool, "build" if tool.endswith("kustomize") else "kustomize", folder], text=True)


@cache
def text(name):
    if name != EXAMPLE:
        return _kustomize(FOLDERS[name])
    [example] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "kubernetes.md").read_text(), re.DOTALL)
    with tempfile.TemporaryDirectory() as checkout:
        Path(checkout, "k8s").symlink_to(ROOT / "k8s")
        (overlay := Path(checkout, "my-overlay")).mkdir()
        (overlay / "kustomization.yaml").write_text(example)
        return _kustomize(overlay)


def documents(name):
    return list(yaml.safe_load_all(text(name)))


def one(name, kind):
    [found] = [document for document in documents(name) if document["kind"] == kind]
    return found


def ray_container(name, group):
    groups = one(name, "RayService")["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    return next(found for found in groups if found["groupName"] == group)["template"]["spec"]["containers"][0]
