"""A real PgBouncer in transaction mode, on loopback, before one of the tests' PostgreSQL servers."""

import contextlib
import os
import shutil
import socket
import subprocess
import time
from urllib.parse import quote

from serve_app.cli.cluster import free_ports
from tests.support.postgres import PASSWORD, UNPRIVILEGED, certify, give_up, server_folder

MANAGED = "sslmode=require&channel_binding=prefer&connect_timeout=10&keepalives=1&keepalives_idle=30&gssencmode=disable"
"""A query as managed services hand them out."""


class PgBouncer:
    """Clients log in by SCRAM over TLS, and share two server connections. All else is at its default."""

    def __init__(self, postgres, **settings):
        self._program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        if self._program is None:
            give_up("needs PgBouncer, such as Debian's package `pgbouncer`")
        self._postgres, self._settings = postgres, settings
        [self.port] = free_ports(1)

    def __enter__(self):
        self._folder = server_folder("baton-pgbouncer-")
        certificate, key = certify(self._folder, "localhost")
        (self._folder / "users").write_text(f'"baton" "{PASSWORD}"\n')
        settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": self._folder / "users",
            "client_tls_sslmode": "require",
            "client_tls_cert_file": certificate,
            "client_tls_key_file": key,
            "pool_mode": "transaction",
            "default_pool_size": 2,
        }
        lines = ["[databases]", f"* = host=127.0.0.1 port={self._postgres.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in (settings | self._settings).items()]
        (self._folder / "ini").write_text("\n".join(lines) + "\n")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        command = [self._program, self._folder / "ini"]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **UNPRIVILEGED)
        while True:
            with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.port)):
                return
            assert self._process.poll() is None, "PgBouncer exited."
            time.sleep(0.01)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def url(self, database, query=MANAGED):
        return f"postgresql://baton:{quote(PASSWORD)}@127.0.0.1:{self.port}/{database}?{query}"

    def new_database(self, query=MANAGED):
        return self.url(self._postgres.new_database().rpartition("/")[2], query)
