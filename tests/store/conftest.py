"""Every test that takes `store` or `replica` runs on SQLite and on PostgreSQL."""

from contextlib import AsyncExitStack

import pytest

from serve_app.runs import manager
from tests.support.local import LocalGraph
from tests.support.scripted import scripted_model


@pytest.fixture(autouse=True)
def quick_sweep(monkeypatch):
    monkeypatch.setattr(manager, "SWEEP_S", 0.05)


@pytest.fixture
async def replica(store):
    """Starts one more Ingress on the store."""
    async with AsyncExitStack() as stack:

        async def start(name="m", step_ms=0, **settings):
            model = scripted_model(name, step_ms=step_ms, max_model_len=32768)
            return await stack.enter_async_context(LocalGraph(model, store=store, **settings))

        yield start
