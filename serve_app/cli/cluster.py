"""Starts a private Ray cluster on this machine. Ray is imported late, because it reads its variables at import."""

import logging
import os
import random
import secrets
import site
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from deployments.contracts.errors import SettingsError
from serve_app.settings import environment

_PORTS = range(20_000, 30_000)
"""These lie between Ray's ranges, and below the one from which the kernel gives a port to each new connection.

A port from that range could be taken by one of Ray's connections in the seconds before it is bound.
"""


def has_gpu_device() -> bool:
    """Whether this machine has an NVIDIA or an AMD GPU."""
    return Path("/dev/nvidiactl").exists() or Path("/dev/kfd").exists()


def check_port(host: str, port: int) -> None:
    """Raise if the port is in use. HAProxy would share it with another HAProxy, and each would get some requests."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise SettingsError(f"Cannot listen on {host} port {port}: {error.strerror}.") from None


def free_ports(count: int) -> list[int]:
    ports: list[int] = []
    for port in random.SystemRandom().sample(_PORTS, len(_PORTS)):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == count:
            return ports
    raise SettingsError(f"Baton needs {count} free ports from {_PORTS[0]} to {_PORTS[-1]} on 127.0.0.1.")


def private_environment(folder: Path) -> dict[str, str]:
    """Variables for a cluster that contacts nobody and shares no port or file with another on this machine."""
    ports = ("HAPROXY_METRICS_PORT", "HAPROXY_STATS_PORT", "FALLBACK_PROXY_HTTP_PORT", "FALLBACK_PROXY_GRPC_PORT")
    files = {
        "CONFIG_FILE_LOC": "haproxy.cfg",
        "SOCKET_PATH": "admin",
        "EXPORTER_SOCKET_PATH": "exporter",
        "METRICS_SOCKET_PATH": "metrics",
        "SERVER_STATE_FILE": "state",
        "SERVER_STATE_BASE": "",
    }
    return {
        **environment.NO_OUTSIDE_CONTACTS,
        **{f"RAY_SERVE_{name}": str(port) for name, port in zip(ports, free_ports(len(ports)), strict=True)},
        **{f"RAY_SERVE_HAPROXY_{name}": str(folder / file) for name, file in files.items()},
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        # Otherwise the idle worker that built the graph would stay for good, with the memory of all that it imported.
        "RAY_num_workers_soft_limit": "0",
        **environment.PATIENCE,
        # The default of 30 s gives proxies on other nodes time to notice, and would delay every exit.
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "1",
    }


def temporary_home(folder: Path) -> dict[str, str]:
    """Variables that give Ray's head a home folder in which it does not probe cloud providers' metadata addresses.

    It probes them at every start, whatever the usage settings, unless `~/ray_bootstrap_config.yaml` exists.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase()}


@contextmanager
def private_settings() -> Iterator[Path]:
    """Set the private cluster's variables, except those that the user has set. Enter this before Ray is imported."""
    with tempfile.TemporaryDirectory(prefix="baton-") as name:
        for key, value in (private_environment(Path(name)) | environment.fast_path()).items():
            os.environ.setdefault(key, value)
        yield Path(name)


@contextmanager
def local_ray(folder: Path) -> Iterator[None]:
    import ray

    home = str(Path.home())
    os.environ.update(temporary_home(folder))
    try:
        ray.init(
            address="local",
            namespace="serve",
            include_dashboard=False,
            logging_level=logging.WARNING,
            log_to_driver=False,
            object_store_memory=256 * 2**20,  # Baton's calls do not use the object store.
            runtime_env={"env_vars": {"HOME": home}},  # Replicas find the user's model cache there.
        )
        os.environ["HOME"] = home
        yield
    finally:
        # Ray does not track HAProxy or an engine's processes, so they would outlive it.
        started = psutil.Process().children(recursive=True)
        try:
            ray.shutdown()
        finally:
            for process in started:
                with suppress(psutil.Error):
                    process.kill()
