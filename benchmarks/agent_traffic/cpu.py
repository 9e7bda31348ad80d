"""The CPU time of a turn, in all of a server's processes."""

import asyncio
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice

from benchmarks.agent_traffic.apis import APIS, MODEL, RESPONSES, STORED, Api
from benchmarks.agent_traffic.setup import STAGES, Setup, send_all
from benchmarks.agent_traffic.table import Row, ratio_row
from benchmarks.agent_traffic.traffic import Request
from benchmarks.load import Workload, apply_load
from tests.support.server import Server

_OTHERS, _ELAPSED = "Ray and HAProxy", "elapsed"
_SHORT = Workload(users=32, rounds=8, tokens=8)
_MEDIAN_STEP = 700

Cost = dict[str, float]
"""Milliseconds for each turn: of CPU by stage, and elapsed."""
Batch = tuple[list[Request], list[Request]]
"""The requests that prepare the caches, and those that are measured."""


def _cpu_seconds(pids: Sequence[int]) -> dict[int, float]:
    """By each process's CPU clock. psutil counts in ticks of 10 ms, which is much of a turn."""
    used = {}
    for pid in pids:
        with suppress(OSError):
            used[pid] = time.clock_gettime(~pid << 3 | 2)  # What `clock_getcpuclockid` gives on Linux.
    return used


@cache
def _stages(server: Server) -> dict[int, str]:
    return {replica.pid: stage for stage in STAGES for replica in server.replicas(stage)}


def _cost(server: Server, work: Callable[[], object], turns: int) -> Cost:
    stages = _stages(server)
    before = _cpu_seconds(pids := [process.pid for process in server.processes()])
    started = time.perf_counter()
    work()
    after, seconds = _cpu_seconds(pids), time.perf_counter() - started
    after |= _cpu_seconds([process.pid for process in server.processes() if process.pid not in before])
    cost = dict.fromkeys((*STAGES, _OTHERS), 0.0)
    for pid, used in after.items():
        cost[stages.get(pid, _OTHERS)] += (used - before.get(pid, 0)) * 1000 / turns
    return cost | {_ELAPSED: seconds * 1000 / turns}


def _batch_cost(server: Server, batch: Batch) -> tuple[Cost, list[int]]:
    """Also gives the length of each measured prompt."""
    preparing, measured = batch
    send_all(server, preparing)
    replies = []
    cost = _cost(server, lambda: replies.extend(send_all(server, measured)), len(measured))
    return cost, [reply.prompt_tokens for reply in replies]


def _totals(costs: Sequence[Cost]) -> list[float]:
    return [sum(cost.values()) - cost[_ELAPSED] for cost in costs]


def _by_stage(costs: Sequence[Cost]) -> str:
    return ", ".join(f"{stage} {statistics.median(cost[stage] for cost in costs):.1f}" for stage in costs[0])


def _compare(title: str, servers: list[Server], batches: Iterator[Batch], target: float) -> tuple[Row, Row]:
    """Each batch goes to both servers, which take turns to be first. The second row has the cost by stage."""
    costs: list[list[Cost]] = [[] for _ in servers]
    tokens, sizes = [], []
    for repeat, batch in enumerate(batches):
        lengths = set()
        for place, server in list(enumerate(servers))[:: -1 if repeat % 2 else 1]:
            cost, prompts = _batch_cost(server, batch)
            costs[place].append(cost)
            lengths.add(tuple(prompts))
        if len(lengths) > 1:
            raise ValueError(f"{title}: the servers' prompts differ in length: {list(lengths)}")
        tokens += prompts
        sizes += [len(request.body) for request in batch[1]]
    title += f" ({statistics.mean(tokens):,.0f} tokens, {statistics.mean(sizes) / 1000:,.0f} kB)"
    row = ratio_row(title, _totals(costs[0]), _totals(costs[1]) if costs[1:] else [], target, "the baseline")
    return row, Row("The same by stage, ms", ". Baseline: ".join(map(_by_stage, costs)))


def _warm_batches(setup: Setup, api: Api, script: str, seed: str) -> Iterator[Batch]:
    """Each repeat goes back to the same history, and grows from a little under the size to a little over."""
    turns = setup.sizes.warm_turns
    history = setup.traffic.history(script, seed)
    history.grow_to(setup.sizes.history - turns * _MEDIAN_STEP // 2, setup.traces.steps("warm"))
    start, steps = len(history.exchanges), setup.traces.typical_steps("warm")
    for _ in range(setup.repeats):
        del history.exchanges[start:]
        requests = []
        for step in islice(steps, turns + 2):
            history.add(step)
            requests.append(setup.traffic.request(api, history))
        yield requests[:2], requests[2:]


def _long_batches(setup: Setup, api: Api, script: str, seed: str) -> Iterator[Batch]:
    history, steps = setup.history(script, setup.sizes.long_history, seed), setup.traces.typical_steps("long")

    def turn() -> Request:
        history.add(next(steps))
        return setup.traffic.request(api, history)

    for repeat in range(setup.repeats):
        yield [] if repeat else [turn()], [turn() for _ in range(setup.sizes.long_turns)]


def _cold_batches(setup: Setup, api: Api, script: str, seed: str) -> Iterator[Batch]:
    """Of a cold turn, the server has seen only the tools."""
    for repeat in range(setup.repeats):
        seeds = (f"{seed} {repeat} {turn}" for turn in range(setup.sizes.cold_turns))
        yield [], [setup.traffic.request(api, setup.history(script, setup.sizes.history, own)) for own in seeds]


TURNS = {
    "warm": ("CPU for a warm turn", _warm_batches, 0.25),
    "long": ("CPU for a warm turn on a long history", _long_batches, 0.15),
    "cold": ("CPU for a cold turn", _cold_batches, 1.0),
}


def turns(setup: Setup, servers: list[Server], part: str, apis: list[str], scripts: list[str]) -> Iterator[Row]:
    title, batches, target = TURNS[part]
    for script in scripts:
        for name in apis:
            seed = f"{title}, {name}, {script}"
            yield from _compare(seed, servers, batches(setup, APIS[name], script, seed), target)


def at_rest(servers: list[Server]) -> Row:
    """Ray's own use is in every figure, in proportion to the time that a turn takes."""
    used = _totals([_cost(server, partial(time.sleep, 2), 2) for server in servers])
    return Row("CPU at rest, ms a second", ". Baseline: ".join(f"{ms:.0f}" for ms in used))


def stored(setup: Setup, server: Server) -> Iterator[Row]:
    """Stored responses against unstored ones, on this checkout's server and SQLite."""

    def short(api: Api, seed: str) -> Cost:
        workload = replace(_SHORT, fields={"model": MODEL, "store": api.store})
        return _cost(server, lambda: asyncio.run(apply_load(server.port, api.path, workload, seed)), _SHORT.requests)

    apis = STORED, RESPONSES
    runs = [[short(api, f"{api.store} {repeat}") for api in apis] for repeat in range(setup.repeats + 1)][1:]
    yield _stored_row(f"{_SHORT.users} users with short prompts", runs)
    batches = zip(*(_warm_batches(setup, api, "ASCII", f"stored {api.store}") for api in apis), strict=True)
    runs = [[_batch_cost(server, batch)[0] for batch in pair] for pair in batches]
    yield _stored_row(f"a warm turn on {setup.sizes.history:,} tokens", runs)


def _stored_row(work: str, runs: list[list[Cost]]) -> Row:
    with_store, without = map(_totals, zip(*runs, strict=True))
    return ratio_row(f"CPU for a stored response, {work}", with_store, without, 1.3, "an unstored one")
