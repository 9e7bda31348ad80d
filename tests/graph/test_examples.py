"""Handles, and all of `examples/`, on real Ray and real weights."""

import sys

import pytest

from serve_app.cli.cluster import free_ports
from tests.support.server import Server


@pytest.mark.parametrize(("steps", "keys"), [("in_front guardrail_and_dataset", "a=one,b=two"), ("retrieval", "")])
def test_baton_is_a_part_of_other_applications(steps, keys):
    [port] = free_ports(1)
    command = [sys.executable, "-m", "tests.graph.with_handles", str(port), *steps.split()]
    with Server.on_plain_ray(command, port, {"BATON_API_KEYS": keys}) as server:
        server.wait_for(lambda: "All is well." in server.log, 600)
