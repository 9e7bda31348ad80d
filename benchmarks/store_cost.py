"""What storing responses costs, in CPU and on disk, and how the store bears a crowd.

    python -m benchmarks.store_cost [--only PART ...] [--database NAME]

It needs PostgreSQL's server programs, and starts a server of its own.
"""

import argparse
import asyncio
import itertools
import multiprocessing
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
from msgspec import Raw, json

from benchmarks.figures import spread
from benchmarks.front_end_cpu import cpu_seconds, measure
from benchmarks.load import Workload, apply_load, words
from tests.support.local import LocalGraph, until
from tests.support.models import smol_folder
from tests.support.postgres import Postgres
from tests.support.scripted import scripted_model
from tests.support.server import Server

PATH = "/v1/responses"
PARTS = ("short", "long", "growth", "crowd", "cancel")
REPEATS = 5
BUSY = Workload(users=32, rounds=10, tokens=8)
ALONE = Workload(users=1, rounds=10, tokens=8)
MODES: dict[str, dict[str, Any]] = {"store: false": {"store": False}, "stored": {}, "background": {"background": True}}
HISTORY_TOKENS = 90_000
TURN_TOKENS = 500
CROWD, CROWD_TURNS, SPINNERS = 128, 4, 4
WAYS = ("resent", "resent with ids", "previous_response_id", "conversation")
_SEEDS = itertools.count()


def _tool(number: int) -> dict[str, Any]:
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    description = words(random.Random(number), 400)
    return {"type": "function", "name": f"tool_{number}", "description": description, "parameters": schema}


TOOLS = Raw(json.encode([_tool(number) for number in range(25)]))
INSTRUCTIONS = words(random.Random(0), 2000)


class Agent:
    """A conversation of tool calls, to which each turn adds one call and its result."""

    def __init__(self, http: aiohttp.ClientSession, tokens: int, way: str = "resent") -> None:
        self.new_bytes = 0
        """Of the items that the turns added, and of their replies' output."""
        self._http, self._way, self._chance = http, way, random.Random(next(_SEEDS))
        self._items = [self._item({"role": "user", "content": words(self._chance, 50)})]
        for _ in range(tokens // TURN_TOKENS):
            self._add_call()
        self._base: dict[str, str] = {}

    def _item(self, item: dict[str, str]) -> Raw:
        named = {"id": f"item_{self._chance.getrandbits(128):x}"} if self._way == "resent with ids" else {}
        self.new_bytes += len(encoded := json.encode(item | named))
        return Raw(encoded)

    def _add_call(self) -> None:
        call = {"call_id": f"call_{self._chance.getrandbits(64):x}"}
        self._items += [
            self._item({"type": "function_call", "name": "tool_0", "arguments": '{"path": "log.txt"}', **call}),
            self._item({"type": "function_call_output", "output": words(self._chance, TURN_TOKENS - 50), **call}),
        ]

    async def turn(self, **fields: Any) -> None:
        if self._way == "conversation" and not self._base:
            async with self._http.post("/v1/conversations", raise_for_status=True) as created:
                self._base = {"conversation": (await created.json())["id"]}
        self._add_call()
        request = {"input": self._items, "tools": TOOLS, "instructions": INSTRUCTIONS, "stream": True, **self._base}
        request |= {"max_output_tokens": 8, "ignore_eos": True, **fields}
        async with self._http.post(PATH, data=json.encode(request)) as reply:
            body = await reply.read()
        last = json.decode(body.rsplit(b"\ndata: ", 2)[1]) if reply.status == 200 else {}
        if last.get("type") not in ("response.completed", "response.incomplete"):
            raise RuntimeError(f"The turn failed: {last.get('response', {}).get('error') or body[-300:]!r}")
        self.new_bytes += len(json.encode(last["response"]["output"]))
        if self._way == "previous_response_id":
            self._base = {"previous_response_id": last["response"]["id"]}
        if self._base:
            self._items = []


def session(port: int) -> aiohttp.ClientSession:
    connector, timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout(600)
    return aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector, timeout=timeout)


def show_costs(cpu: dict[str, list[float]]) -> None:
    for mode, values in cpu.items():
        ratios = [value / unstored for value, unstored in zip(values, cpu["store: false"], strict=True)]
        print(f"  {mode:13} ms of CPU {spread(values)}, to unstored {spread(ratios, 2)}", flush=True)


def short(server: Server) -> None:
    measure(server, PATH, replace(BUSY, rounds=3))
    cpu: dict[str, list[float]] = {mode: [] for mode in MODES}
    wall: dict[str, list[float]] = {mode: [] for mode in MODES}
    for _ in range(REPEATS):
        for mode, fields in MODES.items():
            cpu[mode].append(measure(server, PATH, replace(BUSY, fields=fields)) * 1e3 / BUSY.requests)
            started = time.perf_counter()
            asyncio.run(apply_load(server.port, PATH, replace(ALONE, fields=fields)))
            wall[mode].append((time.perf_counter() - started) * 1e3 / ALONE.requests)
    show_costs(cpu)
    for mode in MODES:
        print(f"  {mode:13} ms from start to end {spread(wall[mode])}", flush=True)


async def long(server: Server) -> None:
    """Warm turns of eight agents that resend their histories."""
    cpu: dict[str, list[float]] = {"store: false": [], "stored": []}

    async def work(agent: Agent, turns: int, **fields: Any) -> None:
        for _ in range(turns):
            await agent.turn(**fields)

    async with session(server.port) as http:
        agents = {mode: [Agent(http, HISTORY_TOKENS) for _ in range(8)] for mode in cpu}
        for mode in cpu:
            await asyncio.gather(*(work(agent, 2, **MODES[mode]) for agent in agents[mode]))
        for _, mode in itertools.product(range(REPEATS), cpu):
            before = cpu_seconds(server)
            await asyncio.gather(*(work(agent, 5, **MODES[mode]) for agent in agents[mode]))
            cpu[mode].append(sum(used - before.get(pid, 0) for pid, used in cpu_seconds(server).items()) * 1e3 / 40)
    show_costs(cpu)


async def growth(server: Server, size: Callable[[], int]) -> None:
    """By the size of the database's files, so with indexes and unused space in pages."""
    async with session(server.port) as http:
        for (tokens, turns), way in itertools.product(((HISTORY_TOKENS, 40), (10 * HISTORY_TOKENS, 20)), WAYS):
            await (agent := Agent(http, tokens, way)).turn()
            before, agent.new_bytes = size(), 0
            for _ in range(turns):
                await agent.turn()
            grown, new = (size() - before) / turns, agent.new_bytes / turns
            print(f"  {tokens:7,} tokens, {way:21} {grown:,.0f} bytes a turn for {new:,.0f} new ones", flush=True)


def watch(port: int, stop: Path) -> float:
    """The longest gap in unstored streams of a token every 10 ms. It has a process of its own."""

    is_stopped = stop.exists

    async def follow() -> float:
        longest = 0.0
        request = {"input": "Hello.", "store": False, "stream": True, "max_output_tokens": 20_000, "ignore_eos": True}
        async with session(port) as http:
            while not is_stopped():
                async with http.post(PATH, json=request, raise_for_status=True) as reply:
                    last = time.perf_counter()
                    async for _ in reply.content.iter_any():
                        longest, last = max(longest, time.perf_counter() - last), time.perf_counter()
                        if is_stopped():
                            break
        return longest

    return asyncio.run(follow())


@contextmanager
def spinning(count: int) -> Iterator[None]:
    script = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"  # It ends if this process dies.
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", script]))
            stack.callback(process.kill)
        yield


async def crowd(server: Server, tokens: int) -> None:
    """Half of the conversations resend their history, and half name the previous response."""
    failures: list[str] = []

    async def work(agent: Agent, turns: int) -> None:
        for _ in range(turns):
            try:
                await agent.turn()
            except (RuntimeError, aiohttp.ClientError) as error:
                failures.append(str(error))

    async with session(server.port) as http:
        agents = [Agent(http, tokens, WAYS[number % 2 * 2]) for number in range(CROWD)]
        for name, turns, spinners in (("first", 1, 0), ("later", CROWD_TURNS, 0), ("later", CROWD_TURNS, SPINNERS)):
            with ExitStack() as stack:
                stop = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "stop"
                pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
                stack.callback(stop.touch)
                await asyncio.wrap_future(pool.submit(_tool, 0))  # It has started.
                gap, started = pool.submit(watch, server.port, stop), time.perf_counter()
                with spinning(spinners):
                    await asyncio.gather(*(work(agent, turns) for agent in agents))
                seconds = time.perf_counter() - started
            print(
                f"  {name} turns, {spinners} processes spin: {len(failures)} of {CROWD * turns} failed",
                f"in {seconds:.0f} s, a bystander's longest gap {gap.result() * 1e3:,.0f} ms",
                *set(failures),
                flush=True,
            )
            failures.clear()


async def cancellations(url: str) -> None:
    """Two replicas' logic in this process, where the engine can be watched."""
    model, waits = scripted_model(step_ms=10), []
    async with LocalGraph(model, store=url) as holder, LocalGraph(model, store=url) as other:
        for attempt in range(20):
            response = await holder.respond("x", background=True)
            await asyncio.sleep(0.3 + attempt * 0.013)
            started = time.perf_counter()
            await other.post(f"{PATH}/{response['id']}/cancel")
            await until(lambda: not holder.engine.running())
            waits.append((time.perf_counter() - started) * 1e3)
    print(f"  ms from a cancellation on another replica to a free engine {spread(waits)}", flush=True)


def sqlite_size(file: str) -> int:
    with closing(sqlite3.connect(file)) as connection:
        pages, free, page_size = (
            connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
        )
    return int((pages - free) * page_size)


def postgresql_size(postgres: Postgres, url: str) -> int:
    query = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
    return int(postgres.sql(query, url.rpartition("/")[2]))


def run_parts(url: str, size: Callable[[], int], options: argparse.Namespace) -> None:
    arguments = [
        "--engine",
        "replay",
        "--engine-arg",
        "step_ms=10",
        "--engine-arg",
        "max_model_len=1200000",
        "--store",
        url,
    ]
    with Server.baton(smol_folder(), *arguments) as server:
        server.wait_until_ready()
        time.sleep(5)  # HAProxy reloads once more after the first reply.
        parts: dict[str, Callable[[], None]] = {
            "short": lambda: short(server),
            "long": lambda: asyncio.run(long(server)),
            "growth": lambda: asyncio.run(growth(server, size)),
            "crowd": lambda: asyncio.run(crowd(server, options.crowd_tokens)),
            "cancel": lambda: asyncio.run(cancellations(url)),
        }
        for part in options.only:
            print(f" {part}", flush=True)
            parts[part]()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--database", choices=("sqlite", "postgresql"), help="the default is both")
    parser.add_argument("--crowd-tokens", type=int, default=HISTORY_TOKENS, help="the history of each in the crowd")
    options = parser.parse_args()
    if options.database != "postgresql":
        with tempfile.TemporaryDirectory() as folder:
            print("SQLite")
            run_parts(f"sqlite:///{folder}/store.db", partial(sqlite_size, f"{folder}/store.db"), options)
    if options.database != "sqlite":
        with Postgres(durable=True) as postgres:
            print("PostgreSQL")
            run_parts(url := postgres.new_database(), partial(postgresql_size, postgres, url), options)


if __name__ == "__main__":
    main()
