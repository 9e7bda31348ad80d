"""Short forms of the rows of `make chaos` that have several keys. The waits are not judged here, only the outcomes."""

import math
import sys

import pytest
import pytest_asyncio

from tests.chaos import accounting, neighbours
from tests.chaos.commons import commons

pytestmark = [
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs HAProxy"),
]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def arena(tmp_path_factory):
    async with commons(tmp_path_factory.mktemp("commons")) as arena:
        yield arena


@pytest.mark.parametrize(
    ("scenario", "arguments"),
    [
        (neighbours.neighbour, (neighbours.slow_patterns, {200}, math.inf)),
        (neighbours.neighbour, (neighbours.many_choices, {200}, math.inf)),
        (neighbours.neighbour, (neighbours.scored_echo, {200, 400}, math.inf)),
        (neighbours.slow_bodies, (300, math.inf)),
        (accounting.usage, (8, 1)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
async def test_a_bystander_is_served_and_the_usage_adds_up(arena, scenario, arguments):
    is_met, measured = await scenario(arena, *arguments)
    assert is_met, measured
