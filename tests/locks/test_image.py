"""The Dockerfile against the lock that it installs. No test builds the image."""

import re
import shlex

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from serve_app.settings.environment import NO_OUTSIDE_CONTACTS
from tests.locks.resolving import LOCKS, PROJECT, PYTHONS, ROOT, resolve_project

DOCKERFILE = re.sub(r"(?m)^#.*\n|\\\n", "", (ROOT / "Dockerfile").read_text())


def instructions(name):
    return [shlex.split(arguments) for arguments in re.findall(rf"(?m)^{name} (.*)", DOCKERFILE)]


def the_only(pattern):
    (found,) = set(re.findall(pattern, DOCKERFILE))
    return found


@pytest.fixture(scope="module")
def python():
    return the_only(r"FROM python:(3\.\d+)-")


@pytest.fixture(scope="module")
def packages(python):
    """What the image installs, resolved with the Dockerfile's own Python, lock and extra."""
    return resolve_project(python, LOCKS / the_only(r"--constraint (\S+)"), [the_only(r"--extra (\S+)")])


def test_the_base_has_a_python_that_the_locks_are_checked_for(python):
    assert python in PYTHONS


def test_it_installs_vllm_and_no_development_tool(packages):
    tools = {Requirement(line).name for line in PROJECT["optional-dependencies"]["dev"]}
    assert "vllm" in packages
    # vLLM itself needs the two SDKs, and only an extra of Ray is for development.
    assert tools & packages.keys() <= {"anthropic", "openai", "ray"}


def test_the_lock_holds_the_toolkit_that_cuda_home_names(packages):
    """The compiler is in the lock only because one of vLLM's dependencies asks for it. That may change."""
    parts = ("nvidia-cuda-nvcc", "nvidia-cuda-crt", "nvidia-cuda-cccl", "nvidia-cuda-runtime", "nvidia-nvvm")
    releases = {Version(packages[part]).release[:2] for part in parts}
    assert len(releases) == 1, "The compiler and its headers are of different releases"
    assert releases.pop()[0] == int(the_only(r"nvidia/cu(\d+)"))
    assert {"flashinfer-python", "ninja", "triton"} <= packages.keys()


def test_all_that_it_copies_is_in_the_build_context():
    everything, *rules = (ROOT / ".dockerignore").read_text().split()
    assert everything == "*"
    sources = {source for *sources, _ in instructions("COPY") for source in sources}
    assert sources == {rule.removeprefix("!") for rule in rules if rule.startswith("!")}
    assert [source for source in sources if not (ROOT / source).exists()] == []


def test_it_opts_out_of_reports_and_leaves_a_cluster_its_network():
    environment = dict(setting.split("=", 1) for settings in instructions("ENV") for setting in settings)
    needs_the_network = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "VLLM_HOST_IP", "FLASHINFER_CUBINS_REPOSITORY"}
    for name, value in NO_OUTSIDE_CONTACTS.items():
        assert environment.get(name) == (None if name in needs_the_network else value), name
