"""The cost of one hop between two replicas, for three ways to carry a request. It is the reason for Baton's channels.

    python -m benchmarks.transport

The callee answers a request of 2 kB at once with one small message, so the figures are those of the transport alone.
"""

import argparse
import asyncio
import statistics
import time
from typing import Any

from benchmarks.figures import spread
from serve_app.cli.cluster import local_ray, private_settings
from serve_app.settings.environment import REPLICAS

REQUEST, REPLY = b"q" * 2000, b"a" * 20
USERS, ROUNDS, REPEATS = 32, 20, 5
WAYS = {
    "own_call": "A handle call for each request",
    "shared_call": "One handle call for the requests that are ready together",
    "socket": "A TCP connection that stays open",
}


class Callee:
    async def answer(self, requests: list[bytes]) -> list[bytes]:
        return [REPLY] * len(requests)

    async def cpu_seconds(self) -> float:
        return time.process_time()

    async def listen(self) -> int:
        async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            while await reader.readexactly(len(REQUEST)):
                writer.write(REPLY)

        self._server = await asyncio.start_server(serve, "127.0.0.1")
        return self._server.sockets[0].getsockname()[1]


class Caller:
    async def __init__(self, callee: Any) -> None:  # type: ignore[misc]
        self._callee = callee.options(_by_reference=False, request_serialization="pickle")
        self._reader, self._writer = await asyncio.open_connection("127.0.0.1", await callee.listen.remote())
        self._reading = asyncio.Lock()
        self._gathering: tuple[list[bytes], asyncio.Task[None]] | None = None

    async def own_call(self) -> None:
        await self._callee.answer.remote([REQUEST])

    async def shared_call(self) -> None:
        async def send(requests: list[bytes]) -> None:
            self._gathering = None
            await self._callee.answer.remote(requests)

        if self._gathering is None:
            requests: list[bytes] = []
            self._gathering = requests, asyncio.create_task(send(requests))
        self._gathering[0].append(REQUEST)
        await self._gathering[1]

    async def socket(self) -> None:
        self._writer.write(REQUEST)
        async with self._reading:
            await self._reader.readexactly(len(REPLY))

    async def measure(self, way: str, users: int) -> tuple[float, float]:
        """Both replicas' CPU time for a request, and its median round trip, in milliseconds."""
        trips = []

        async def user(number: int) -> None:
            for turn in range(ROUNDS):
                await asyncio.sleep((7 * number + 3 * turn) % 20 / 1000)  # Real requests do not arrive in step.
                started = time.perf_counter()
                await getattr(self, way)()
                trips.append(time.perf_counter() - started)

        before = await self._callee.cpu_seconds.remote() + time.process_time()
        await asyncio.gather(*map(user, range(users)))
        used = time.process_time() + await self._callee.cpu_seconds.remote() - before
        return 1000 * used / len(trips), 1000 * statistics.median(trips)


async def report(caller: Any) -> None:
    for way, title in WAYS.items():
        await caller.measure.remote(way, USERS)
        cpu = [(await caller.measure.remote(way, USERS))[0] for _ in range(REPEATS)]
        trip = [(await caller.measure.remote(way, 1))[1] for _ in range(REPEATS)]
        print(f"{title}: {spread(cpu, 2)} ms of CPU at {USERS} users, {spread(trip, 2)} ms round trip alone")


def run() -> None:
    with private_settings() as folder, local_ray(folder):
        from ray import serve

        deployment = serve.deployment(
            max_ongoing_requests=4096,
            logging_config={"enable_access_log": False},
            ray_actor_options={"num_cpus": 0, "runtime_env": {"env_vars": REPLICAS}},
        )
        serve.start(proxy_location="Disabled")
        caller = serve.run(deployment(Caller).bind(deployment(Callee).bind()), route_prefix=None)
        asyncio.run(report(caller))


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    run()
