"""What a lock says, and what an installer would make of it. Both for Linux on x86-64."""

import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
LOCKS = ROOT / "requirements"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PYTHONS = list(SpecifierSet(PROJECT["requires-python"]).filter(f"3.{minor}" for minor in range(100)))

# The glibc of Ubuntu 22.04. The image's is newer.
_PLATFORM = "x86_64-manylinux_2_35"


class UnresolvableError(Exception):
    pass


def pins(text, python):
    """The version of each package whose line applies to that Python."""
    environment = {
        "implementation_name": "cpython",
        "os_name": "posix",
        "platform_machine": "x86_64",
        "platform_python_implementation": "CPython",
        "platform_system": "Linux",
        "python_full_version": f"{python}.0",
        "python_version": python,
        "sys_platform": "linux",
    }
    versions = {}
    for line in text.splitlines():
        if not line or line.startswith("#"):
            continue
        requirement = Requirement(line)
        assert [specifier.operator for specifier in requirement.specifier] == ["=="], f"Not a pin: {line}"
        if requirement.marker is None or requirement.marker.evaluate(environment):
            name = canonicalize_name(requirement.name)
            assert name not in versions, f"Pinned twice for Python {python}: {name}"
            versions[name] = str(requirement.specifier).removeprefix("==")
    return versions


def resolve(python, *arguments):
    """What uv would install from wheels alone. It reads the package index, but needs no such interpreter."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--no-header", "--no-annotate"]
    target = ["--python", sys.executable, "--python-version", python, "--python-platform", _PLATFORM]
    done = subprocess.run(
        [*command, *target, "--only-binary", ":all:", *arguments], capture_output=True, text=True, cwd=ROOT
    )
    if done.returncode != 0:
        raise UnresolvableError(done.stderr)
    return pins(done.stdout, python)


def resolve_project(python, lock, extras):
    """As `make install` does: pyproject.toml says which packages, and the lock only which versions."""
    return resolve(python, "pyproject.toml", "--constraint", lock, *(f"--extra={extra}" for extra in extras))
