"""Short forms of `make chaos`. The tests run in order."""

import math
import sys

import pytest
import pytest_asyncio

from tests.chaos import scenarios

pytestmark = [
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs HAProxy"),
]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def arena(tmp_path_factory):
    async with scenarios.arena(tmp_path_factory.mktemp("chaos"), users=12, verses=11, agents=4, history=0) as arena:
        yield arena


@pytest.mark.parametrize(
    ("scenario", "arguments"),
    [
        (scenarios.kills, (1, 1, 1)),
        (scenarios.freeze, (False,)),
        (scenarios.controller, ()),
        (scenarios.update, ()),
        (scenarios.scale_down, (2,)),
        (scenarios.ingress, ()),
        (scenarios.real_weights, (2,)),
        (scenarios.overload, (2, 4, 2, math.inf)),
        (scenarios.soak, (300,)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
async def test_no_request_is_lost(arena, scenario, arguments):
    is_met, measured = await scenario(arena, *arguments)
    assert is_met, measured
