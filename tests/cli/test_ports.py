import socket

import pytest

from deployments.contracts.errors import SettingsError
from serve_app.cli import cluster


def test_free_ports_are_none_that_the_kernel_gives_out_or_that_are_taken(monkeypatch):
    taken, *others = ports = cluster.free_ports(3)
    assert max(ports) < 32_768
    monkeypatch.setattr(cluster, "_PORTS", ports)
    with socket.create_server(("127.0.0.1", taken)):
        assert sorted(cluster.free_ports(2)) == sorted(others)
        with pytest.raises(SettingsError, match="3 free ports"):
            cluster.free_ports(3)
