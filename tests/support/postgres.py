"""A real PostgreSQL server of the tests' own, on loopback."""

import contextlib
import datetime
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
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from serve_app.cli.cluster import free_ports

PASSWORD = "hush hush"
UNPRIVILEGED = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}
"""For `subprocess`. PostgreSQL and PgBouncer refuse to run as root."""
_LOGINS = """
local all baton trust
local all all scram-sha-256
host all baton 127.0.0.1/32 trust
hostssl all certified 127.0.0.1/32 cert
host all all 127.0.0.1/32 scram-sha-256
"""


def give_up(reason):
    (pytest.fail if os.environ.get("BATON_TEST_POSTGRES") == "required" else pytest.skip)(reason)


def server_folder(prefix):
    folder = Path(tempfile.mkdtemp(prefix=prefix))
    if UNPRIVILEGED:
        shutil.chown(folder, "nobody")
    return folder


def certify(folder, name):
    """Writes a self-signed certificate and its key, which only the folder's owner can read."""
    key, subject = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={name}")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    pem, files = serialization.Encoding.PEM, (folder / f"{name}.crt", folder / f"{name}.key")
    files[0].write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    files[1].touch(0o600)
    files[1].write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    shutil.chown(files[1], folder.stat().st_uid)
    return files


def _programs():
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    if found[-1] is None:
        give_up("needs PostgreSQL's server programs, such as Debian's package `postgresql`")
    return Path(found[-1]).resolve().parent


class Postgres:
    """It trusts `baton`. With `tls`, `app` logs in by SCRAM with `PASSWORD`, and `certified` by its certificate."""

    def __init__(self, durable=False, tls=False, env=None, **settings):
        self._bin = _programs()
        self._tls, self._env = tls, os.environ | (env or {})
        self._settings = {"fsync": durable, "ssl": tls} | settings
        self._names = itertools.count()
        [self.port] = free_ports(1)
        self.url = f"postgresql://baton@127.0.0.1:{self.port}"

    def __enter__(self):
        self.folder = server_folder("baton-postgres-")
        self._run("initdb", "-D", self.folder, "-U", "baton", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        if self._tls:
            self.certificate, key = certify(self.folder, "localhost")
            self.client_certificate, self.client_key = certify(self.folder, "certified")
            self._settings |= {"ssl_cert_file": self.certificate, "ssl_key_file": key}
            self._settings |= {"ssl_ca_file": self.client_certificate}
            (self.folder / "pg_hba.conf").write_text(_LOGINS)
        self.start()
        if self._tls:
            self.sql(f"CREATE USER app PASSWORD '{PASSWORD}' IN ROLE baton; CREATE USER certified IN ROLE baton")
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def _run(self, program, *arguments, check=True):
        command = [self._bin / program, *arguments]
        return subprocess.run(command, check=check, capture_output=True, text=True, env=self._env, **UNPRIVILEGED)

    def sql(self, statements, database="postgres"):
        return self._run("psql", "-XAtq", "-d", f"{self.url}/{database}", "-c", statements).stdout.strip()

    def start(self):
        command = [self._bin / "postgres", "-D", self.folder, "-h", "127.0.0.1", "-p", str(self.port)]
        command += ["-k", self.folder, *(f"--{name}={value}" for name, value in self._settings.items())]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, env=self._env, **UNPRIVILEGED)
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

    def new_database(self, *options):
        name = f"test{next(self._names)}"
        self._run("createdb", f"--maintenance-db={self.url}/postgres", *options, name)
        return f"{self.url}/{name}"
