"""A real server in its own processes, on loopback and with no outside contacts."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil
from huggingface_hub.constants import HF_HOME

from serve_app.cli.cluster import free_ports, private_environment, temporary_home

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
BATON = [sys.executable, "-m", "serve_app"]


class Server:
    def __init__(self, command, port, env=None, cwd=ROOT):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self._folder = tempfile.TemporaryDirectory(prefix="baton-")
        self.folder = folder = Path(self._folder.name)
        self._log = folder / "log"
        self._seen = set()
        # The default store must not be the developer's own.
        env = os.environ | {"XDG_DATA_HOME": str(folder)} | (env(folder) if env else {})
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )

    @classmethod
    def baton(cls, *arguments, checkout=None):
        """With a `checkout`, the server and its replicas import Baton from there."""
        [port] = free_ports(1)
        env = checkout and (lambda _: {"PYTHONPATH": str(checkout)})
        return cls([*BATON, "serve", *map(str, arguments), "--port", str(port)], port, env, checkout or ROOT)

    @classmethod
    def on_plain_ray(cls, command, port, env=None):
        """For a command that starts Ray itself, and so needs the opt-outs that `baton serve` applies."""

        def variables(folder):
            # In a shared folder, Ray would leave its address for the next `serve run` to find.
            own = {"RAY_TMPDIR": str(folder), "RAY_ADDRESS": "local"}
            own |= {"HF_HOME": HF_HOME, "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", f"{Path.home()}/.cache")}
            return private_environment(folder) | temporary_home(folder) | own | (env or {})

        return cls(command, port, variables)

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def replica_logs(self, deployment=""):
        folder = Path(re.search("Its logs are in (.+)", self.log)[1]) / "serve"
        return "".join(file.read_text(errors="replace") for file in sorted(folder.glob(f"replica_*{deployment}*.log")))

    def requests(self):
        """The request log's lines, from `baton serve`."""
        return list(map(json.loads, re.findall(r"-- request (\{.*\})\n", self.replica_logs("Ingress"))))

    def wait_for(self, condition, timeout=300):
        deadline = time.monotonic() + timeout
        while not condition():
            self.processes()
            assert self.process.poll() is None, f"The server exited:\n{self.log}"
            assert time.monotonic() < deadline, f"The server did not get there in time:\n{self.log}"
            time.sleep(0.25)

    def wait_until_ready(self, timeout=300):
        self.wait_for(lambda: "Baton is ready" in self.log, timeout)

    def is_healthy(self):
        try:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{self.url}/health", timeout=5).close()
        except OSError:
            return False
        return True

    def processes(self):
        """Every living process that the server started, also those whose parent is gone."""
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(self.process.pid)
            self._seen |= {root, *root.children(recursive=True)}
        return [process for process in self._seen if _lives(process)]

    def replicas(self, deployment):
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                title = "".join(process.cmdline()[:1]).split()
                if title and title[0].startswith("ray::ServeReplica") and f":{deployment}" in title[0]:
                    found.append(process)
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._folder.cleanup()

    def stop(self):
        self.processes()
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(30)
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()


def _lives(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
