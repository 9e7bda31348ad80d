"""Two Generate replicas that schedule conversations, one of which is stopped. Their connections are in memory."""

import asyncio

import pytest

from deployments.generate import stage
from deployments.generate.engines import start_engine
from deployments.generate.stage import GenerateStage
from deployments.transport import connection, server
from tests.support.local import LocalGraph, until
from tests.support.models import load


class Pair:
    """The conversations start on `old`, and `new` joins later."""

    def __init__(self, max_hold_s=240, step_ms=1):
        models = [
            load(engine_args={"max_cached_tokens": 4096, "step_ms": ms}, max_hold_s=max_hold_s) for ms in (step_ms, 1)
        ]
        self.graph = LocalGraph(models[1])
        self.old, self.new = (GenerateStage(model, start_engine(model)) for model in models)
        self.deployment = self.graph.stages["Generate"]
        self.deployment.set_replicas(self.old.server)
        self.is_scaling_down = True

    async def turn(self, user, tokens, max_tokens=1):
        """Return the replica that was called last."""
        before = self.new.recent_prefixes.published()["count"]
        await self.graph.complete([user] * tokens, max_tokens=max_tokens, ignore_eos=True)
        return self.new if self.new.recent_prefixes.published()["count"] > before else self.old

    async def join(self):
        self.deployment.set_replicas(self.old.server, self.new.server)
        await until(lambda: self.new.server.callers)
        await asyncio.sleep(0.05)  # Long enough for both to report.

    def unlist(self):
        self.deployment.set_replicas(self.new.server)

    def stop(self):
        async def is_scaling_down():
            return self.is_scaling_down

        return asyncio.create_task(self.old.drain(is_scaling_down))


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(connection, "HEARTBEAT_S", 0.02)
    monkeypatch.setattr(server, "REPORT_S", 0.01)
    monkeypatch.setattr(stage, "LINGER_POLL_S", 0.005)


@pytest.mark.parametrize("is_unlisted", [True, False])
async def test_a_replica_that_is_scaled_away_serves_only_its_conversations_until_the_scaling_ends(is_unlisted):
    pair = Pair()
    await pair.turn(100, 1000)
    await pair.join()
    if is_unlisted:
        pair.unlist()
        assert await pair.turn(100, 1100) is pair.old
    stopping = pair.stop()
    for turn in range(2, 6):
        assert (await pair.turn(100, 1000 + 100 * turn), await pair.turn(100 + turn, 500)) == (pair.old, pair.new)
    assert not stopping.done()
    pair.is_scaling_down = False
    await asyncio.wait_for(stopping, 2)
    assert await pair.turn(100, 1600) is pair.new


@pytest.mark.parametrize(("max_hold_s", "linger_s"), [(8, 540), (240, 0.1)], ids=["they end", "the bound"])
async def test_lingering_ends(max_hold_s, linger_s, monkeypatch):
    monkeypatch.setattr(stage, "LINGER_S", linger_s)
    pair = Pair(max_hold_s)
    await pair.turn(100, 1000)
    await pair.join()
    pair.unlist()
    await asyncio.wait_for(pair.stop(), 10)
    assert await pair.turn(100, 1100) is pair.new


async def test_a_held_call_goes_elsewhere_and_so_does_one_that_would_be_held():
    pair = Pair(step_ms=60_000)  # A gate that has yet to time a prefill holds a call for all of `max_hold_s`.
    running = asyncio.create_task(pair.turn(100, 2500))
    await until(pair.old.generator.gate.has_residents)
    held, abandoned = (asyncio.create_task(pair.turn(user, 1800)) for user in (101, 102))
    await until(lambda: pair.old.generator.gate.demand().held == 2)
    abandoned.cancel()
    await until(lambda: pair.old.generator.gate.demand().held == 1)
    await pair.join()
    pair.unlist()
    stopping = pair.stop()
    assert await held is pair.new
    calls = len(pair.deployment.calls)
    assert (await pair.turn(102, 1800), len(pair.deployment.calls) - calls) == (pair.new, 2)
    running.cancel()
    stopping.cancel()


async def test_a_new_conversation_goes_by_the_room_that_the_replicas_report():
    pair = Pair()
    await pair.turn(100, 3000)
    await pair.join()
    assert [await pair.turn(user, 300) for user in range(101, 107)] == [pair.new] * 6
