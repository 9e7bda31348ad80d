"""What storing a response costs beside `store: false`, and how soon a cancellation frees the engine.

    python -m benchmarks.store_cost

It needs PostgreSQL's server programs, and starts a server of its own.
"""

import asyncio
import tempfile
import time
from dataclasses import replace

from benchmarks.figures import spread
from benchmarks.front_end_cpu import measure
from benchmarks.load import Workload, apply_load
from tests.support.local import LocalGraph, until
from tests.support.models import smol_folder
from tests.support.postgres import Postgres
from tests.support.scripted import scripted_model
from tests.support.server import Server

PATH = "/v1/responses"
REPEATS = 5
BUSY = Workload(users=32, rounds=10, tokens=8)
ALONE = Workload(users=1, rounds=30, tokens=8)
MODES = {"store: false": {"store": False}, "stored": {}, "background": {"background": True}}


def costs(url: str) -> None:
    arguments = ["--engine", "replay", "--engine-arg", "step_ms=10", "--store", url]
    with Server.baton(smol_folder(), *arguments) as server:
        server.wait_until_ready()
        time.sleep(5)  # HAProxy reloads once more after the first reply.
        measure(server, PATH, replace(BUSY, rounds=3))
        cpu: dict[str, list[float]] = {mode: [] for mode in MODES}
        wall: dict[str, list[float]] = {mode: [] for mode in MODES}
        for _ in range(REPEATS):
            for mode, fields in MODES.items():
                cpu[mode].append(measure(server, PATH, replace(BUSY, fields=fields)) * 1e3 / BUSY.requests)
                started = time.perf_counter()
                asyncio.run(apply_load(server.port, PATH, replace(ALONE, fields=fields)))
                wall[mode].append((time.perf_counter() - started) * 1e3 / ALONE.requests)
    for mode in MODES:
        print(f"  {mode:13} ms of CPU {spread(cpu[mode])}   ms from start to end {spread(wall[mode])}", flush=True)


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


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Postgres(durable=True) as postgres:
        for name, url in {"SQLite": f"sqlite:///{folder}/store.db", "PostgreSQL": postgres.new_database()}.items():
            print(name)
            costs(url)
            asyncio.run(cancellations(url))


if __name__ == "__main__":
    main()
