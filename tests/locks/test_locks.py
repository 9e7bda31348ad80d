"""The locks against pyproject.toml and the package index. `make lock` mends most failures here."""

import re

import pytest

from tests.locks.resolving import LOCKS, PYTHONS, UnresolvableError, pins, resolve, resolve_project

EXTRAS = {"cpu": ["dev"], "vllm": ["dev", "vllm"]}


def locked(name, python):
    return pins((LOCKS / f"{name}.txt").read_text(), python)


def check(lock, python, extras):
    installed = set(resolve_project(python, lock, extras).items())
    pinned = set(pins(lock.read_text(), python).items())
    assert not installed - pinned, "The lock lacks these"
    assert not pinned - installed, "Nothing needs these"


def test_no_lock_or_python_goes_unchecked():
    assert {lock.stem for lock in LOCKS.glob("*.txt")} == {*EXTRAS, "simulated"}
    assert PYTHONS


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("name", EXTRAS)
def test_a_lock_pins_exactly_what_the_project_installs_from_wheels(name, python):
    check(LOCKS / f"{name}.txt", python, EXTRAS[name])


@pytest.mark.parametrize("python", PYTHONS)
def test_the_simulated_lock_is_the_gpu_lock_with_the_cpus_torch(python):
    gpu_only = re.compile("|".join((LOCKS / "gpu-only").read_text().split()))
    kept = {name: version for name, version in locked("vllm", python).items() if not gpu_only.search(f"{name}==")}
    cpu = locked("cpu", python)
    assert locked("simulated", python) == kept | {"torch": cpu["torch"], "triton": cpu["triton"]}


@pytest.mark.parametrize("python", PYTHONS)
def test_the_simulated_lock_installs_vllm_and_the_tools_from_wheels(python):
    installed = resolve(python, "--no-deps", LOCKS / "simulated.txt")
    assert installed == locked("simulated", python)
    assert {"vllm", "ray", "pytest", "mypy"} <= installed.keys()


@pytest.mark.parametrize(
    ("line", "replacement", "error", "cause"),
    [
        pytest.param(r"setuptools==.*\n", "setuptools==84.2.1\n", UnresolvableError, "setuptools", id="another python"),
        pytest.param(r"psutil==.*\n", "psutil==6.1.1\n", UnresolvableError, "psutil", id="out of range"),
        # Its wheels end at Python 3.11.
        pytest.param(r"pyyaml==.*\n", "pyyaml==6.0\n", UnresolvableError, "no usable wheels", id="no wheel"),
        pytest.param(r"idna==.*\n", "", AssertionError, "The lock lacks", id="incomplete"),
        pytest.param(r"(idna==.*\n)", r"\1asyncpg==0.32.0\n", AssertionError, "Nothing needs", id="left over"),
        pytest.param(r"idna==", "idna>=", AssertionError, "Not a pin", id="a range"),
    ],
)
def test_a_faulty_lock_fails_the_check(tmp_path, line, replacement, error, cause):
    lock = tmp_path / "vllm.txt"
    lock.write_text(re.sub(f"(?m)^{line}", replacement, (LOCKS / "vllm.txt").read_text()))
    with pytest.raises(error, match=cause):
        check(lock, PYTHONS[-1], EXTRAS["vllm"])
