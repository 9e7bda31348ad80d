import pytest

from tests.support.local import LocalGraph
from tests.support.scripted import scripted_model


@pytest.fixture
async def graph(sqlite):
    async with LocalGraph(scripted_model(), store=sqlite) as graph:
        yield graph
