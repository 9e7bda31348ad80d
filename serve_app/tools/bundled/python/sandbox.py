"""Starts a Python interpreter in a bubblewrap sandbox."""

import asyncio
import json
import os
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deployments.contracts.errors import SettingsError

FOLDER = "/mnt/data"
"""Where gpt-oss expects to keep its files."""

_NOBODY = 65534
_LIBRARIES = ("/lib64", "/usr/lib64", "/lib/*-linux-gnu*", "/usr/lib/*-linux-gnu*", "/lib/ld-*", "/usr/share/zoneinfo")
_LIST_PATHS = """
import json, os, site, sys, sysconfig
home = os.path.join(sys.base_prefix, "lib")
print(json.dumps([
    sys.executable,
    os.path.join(sys.prefix, "pyvenv.cfg"),
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    *([] if home in ("/usr/lib", "/lib") else [home]),
]))
"""


@dataclass(frozen=True)
class SandboxLimits:
    timeout_s: float
    memory_mib: int
    processes: int
    output_bytes: int


def _run_as() -> dict[str, Any]:
    """The subprocess options that switch from root to `nobody`, because Linux exempts root from the process limit."""
    return {"user": _NOBODY, "group": _NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}


def _program_mounts(program: Path) -> list[str]:
    """The bubblewrap options that mount the interpreter.

    In a virtual environment it is a chain of symbolic links, which must be kept because it finds its library by them.
    """
    if not program.is_symlink():
        return ["--ro-bind", str(program), str(program)]
    target = Path(os.path.normpath(program.parent / program.readlink()))
    return ["--symlink", str(target), str(program), *_program_mounts(target)]


class Sandbox:
    def __init__(self, python: str, limits: SandboxLimits) -> None:
        if (bubblewrap := shutil.which("bwrap")) is None:
            raise SettingsError("bubblewrap is not installed, and model code never runs without it.")
        try:
            asked = subprocess.run(
                [python, "-I", "-c", _LIST_PATHS], capture_output=True, check=True, cwd="/", **_run_as()
            )
            program, *folders = json.loads(asked.stdout)
        except (OSError, ValueError, subprocess.CalledProcessError):
            who = " by the user `nobody`, as whom a server started by root runs code" if _run_as() else ""
            raise SettingsError(f"The interpreter {python} cannot be run{who}.") from None
        folders += [str(path) for pattern in _LIBRARIES for path in Path("/").glob(pattern[1:])]
        size = str(limits.memory_mib * 2**20 // 4)
        self.limits = limits
        self._command = [
            bubblewrap,
            *("--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL", "--hostname", "sandbox"),
            *("--die-with-parent", "--new-session", "--clearenv", "--dev", "/dev"),
            *(word for folder in (FOLDER, "/tmp", "/dev/shm") for word in ("--size", size, "--tmpfs", folder)),
            *(word for path in dict.fromkeys(folders) for word in ("--ro-bind-try", path, path)),
            *_program_mounts(Path(program)),
            *("--remount-ro", "/dev", "--remount-ro", "/", "--chdir", FOLDER),
            *(program, "-I", "-u", "-X", "utf8", "-c", Path(__file__).with_name("kernel.py").read_text()),
            *map(str, (limits.memory_mib * 2**20, limits.processes, round(10 * limits.timeout_s) + 10)),
        ]

    async def start(self) -> asyncio.subprocess.Process:
        process = await asyncio.create_subprocess_exec(
            *self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={},
            cwd="/",
            **_run_as(),
        )
        with suppress(OSError):  # If the machine runs out of memory, Linux should kill sandboxes first.
            Path(f"/proc/{process.pid}/oom_score_adj").write_text("1000")  # noqa: ASYNC240
        return process
