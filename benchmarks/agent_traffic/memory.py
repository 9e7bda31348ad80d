"""Each replica's memory while agents replay the traces, with their edits and compactions."""

import asyncio
import random
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from itertools import count, cycle, islice, product

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.agent_traffic.apis import APIS
from benchmarks.agent_traffic.setup import STAGES, TIMEOUT_S, Setup
from benchmarks.agent_traffic.table import Row
from benchmarks.agent_traffic.text import SCRIPTS
from benchmarks.agent_traffic.traffic import Request
from benchmarks.client import Client
from deployments.runtime.memory import DEFAULT_CACHE_MIB
from tests.support.server import Server

_AGENTS = 8
_STRETCH = 12
"""The turns that an agent replays of one trace. Each stretch begins cold, so the caches fill soon."""
_READINGS = 6
_REST_S = 10
_LEVEL = 1.1


def _agent(setup: Setup, number: int) -> Iterator[Request]:
    chance, kinds = random.Random(number), list(product(SCRIPTS, APIS.values()))
    for stretch, (script, api) in zip(count(), islice(cycle(kinds), number * len(kinds) // _AGENTS + number, None)):
        turns, history = chance.choice(setup.traces.conversations), setup.traffic.history(script, f"{number} {stretch}")
        start = chance.randrange(max(len(turns) - _STRETCH, 0) + 1)
        for place, turn in enumerate(turns[: start + _STRETCH]):
            history.follow(turn)
            if place >= start:
                yield setup.traffic.request(api, history)


async def _replay(port: int, agents: list[Iterator[Request]], turns: int) -> None:
    left = iter(range(turns))

    async def run(agent: Iterator[Request]) -> None:
        with Client(port) as client:
            for _ in left:
                await next(agent).send(client)

    async with asyncio.timeout(TIMEOUT_S):
        await asyncio.gather(*map(run, agents))


def _caches(server: Server) -> Iterator[Row]:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{server.url}/metrics", timeout=30) as page:
        samples = [s for family in text_string_to_metric_families(page.read().decode()) for s in family.samples]
    totals = Counter[tuple[str, str]]()
    for sample in samples:
        if sample.name in ("baton_cache_lookups_total", "baton_cache_bytes"):
            totals[sample.labels["cache"], sample.labels.get("result", "bytes")] += sample.value
    for name in sorted({name for name, _ in totals}):
        if lookups := totals[name, "hit"] + totals[name, "miss"]:
            hits = f"{totals[name, 'hit'] / lookups:.1%} of {lookups:,.0f} look-ups hit"
            yield Row(f"The cache `{name}` meanwhile", f"{hits}. It holds {totals[name, 'bytes'] / 2**20:,.1f} MiB.")


def memory(setup: Setup, server: Server) -> Iterator[Row]:
    replicas = {stage: replica for stage in STAGES for replica in server.replicas(stage)}
    readings: dict[str, list[float]] = {stage: [] for stage in STAGES}

    def read() -> None:
        for stage, values in readings.items():
            values.append(replicas[stage].memory_info().rss / 2**20)

    agents, turns = [_agent(setup, number) for number in range(_AGENTS)], setup.sizes.memory_turns // _READINGS
    read()
    for _ in range(_READINGS):
        asyncio.run(_replay(server.port, agents, turns))
        read()
    time.sleep(_REST_S)
    read()
    setting = setup.cache_mib or DEFAULT_CACHE_MIB
    for stage, (idle, *later) in readings.items():
        title = f"Memory of {stage}, MiB: idle, after every {turns} turns, and at rest"
        figure = f"{idle:,.0f}; {', '.join(f'{mib:,.0f}' for mib in later[:-1])}; {later[-1]:,.0f}"
        yield Row(title, figure, f"level: at most {_LEVEL} × that after {turns} turns", max(later) <= _LEVEL * later[0])
        above = max(later) - idle
        yield Row("The most above idle", f"{above:,.0f} MiB", f"at most the setting, {setting} MiB", above <= setting)
    yield from _caches(server)
