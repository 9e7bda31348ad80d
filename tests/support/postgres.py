"""A real PostgreSQL server of the tests' own, on loopback."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from serve_app.cli.cluster import free_ports


def _programs():
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    if found[-1] is None:
        give_up = pytest.fail if os.environ.get("BATON_TEST_POSTGRES") == "required" else pytest.skip
        give_up("needs PostgreSQL's server programs, such as Debian's package `postgresql`")
    return Path(found[-1]).resolve().parent


class Postgres:
    def __init__(self, durable=False):
        self._bin = _programs()
        self._options = [] if durable else ["-c", "fsync=off"]
        self._user = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}  # It refuses to run as root.
        self._names = itertools.count()
        [self.port] = free_ports(1)
        self.url = f"postgresql://baton@127.0.0.1:{self.port}"

    def __enter__(self):
        self._folder = tempfile.mkdtemp(prefix="baton-postgres-")
        if self._user:
            shutil.chown(self._folder, "nobody")
        self._run("initdb", "-D", self._folder, "-U", "baton", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def _run(self, program, *arguments, check=True):
        return subprocess.run([self._bin / program, *arguments], check=check, capture_output=True, **self._user)

    def start(self):
        command = [self._bin / "postgres", "-D", self._folder, "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self._process = subprocess.Popen([*command, *self._options], stderr=subprocess.DEVNULL, **self._user)
        while self._run("pg_isready", "-d", f"{self.url}/postgres", check=False).returncode:
            assert self._process.poll() is None, "PostgreSQL exited."
            time.sleep(0.05)

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait(30)

    @contextlib.contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextlib.contextmanager
    def frozen(self):
        root = psutil.Process(self._process.pid)
        root.suspend()
        processes = [root, *root.children()]
        try:
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.suspend()
            yield
        finally:
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.resume()

    def new_database(self):
        name = f"test{next(self._names)}"
        self._run("createdb", f"--maintenance-db={self.url}/postgres", name)
        return f"{self.url}/{name}"
