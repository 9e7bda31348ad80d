"""Starts the servers, and runs the points on them."""

import asyncio
import json
import multiprocessing
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil
from tokenizers import Tokenizer

from benchmarks.cliff.figures import Figures, summarise
from benchmarks.cliff.history import Writer
from benchmarks.cliff.load import Conversations, Load, Method
from benchmarks.cliff.points import Point, Setup, rounds
from benchmarks.cliff.scale import KV_TOKENS, real_engine, real_kv_tokens, simulated_engine
from benchmarks.peers.model import write_model
from benchmarks.peers.servers import BATON, PYTHON, serving
from tests.support.models import smol_folder
from tests.support.server import Server
from tests.support.vllm import IS_SIMULATED

_GRACE_S = 120


@dataclass(frozen=True)
class Run:
    folder: Path
    method: Method
    conversations: Conversations

    def measure(self, points: Sequence[Point], jobs: int) -> Iterator[tuple[Point, Figures | Exception]]:
        """Servers start and stop only between rounds, since that takes CPU time from the points."""
        groups, servers = list(rounds(points, jobs)), {}
        with ExitStack() as everything:
            stacks = {point.setup: everything.enter_context(ExitStack()) for point in points}
            while groups:
                group = groups.pop(0)
                new = [point.setup for point in group if point.setup not in servers]
                with ThreadPoolExecutor(jobs) as threads:
                    servers |= zip(new, threads.map(lambda each: self._start(each, stacks[each]), new), strict=True)
                yield from self._round(group, servers)
                done = servers.keys() - {point.setup for later in groups for point in later}
                with ThreadPoolExecutor(jobs) as threads:
                    list(threads.map(lambda setup: stacks[setup].close(), done))

    def _start(self, setup: Setup, stack: ExitStack) -> Server:
        (model := Path(stack.enter_context(tempfile.TemporaryDirectory())) / "model").mkdir()
        size = simulated_engine(self.method.scale, setup.is_mild) if IS_SIMULATED else real_engine()
        common = write_model(model, size), size.engine_args, self.folder / f"{setup.name}.log"
        if setup.max_hold_s is None:
            return stack.enter_context(serving(PYTHON, *common))
        max_hold_s = setup.max_hold_s / self.method.scale.time
        server = stack.enter_context(serving(BATON, *common, max_hold_s=max_hold_s, replicas=setup.replicas))
        server.wait_until_ready()
        return server

    def _round(self, group: list[Point], servers: dict[Setup, Server]) -> Iterator[tuple[Point, Figures | Exception]]:
        """Each point has a process of its own, so that one's load does not delay the reading of another's."""
        with multiprocessing.get_context("fork").Pool(
            len(group), signal.signal, (signal.SIGTERM, signal.SIG_DFL)
        ) as pool:
            results = [pool.apply_async(self._point, (point, servers[point.setup].port)) for point in group]
            kill_at = time.monotonic() + self.method.middle_s / self.method.scale.time
            end_at = time.monotonic() + self.method.end_s / self.method.scale.time
            for point in group:
                if point.loses_replica:
                    _lose_replica(servers[point.setup], point.setup.replicas, kill_at, end_at)
            for point, result in zip(group, results, strict=True):
                try:
                    yield point, result.get(max(0, end_at - time.monotonic()) + _GRACE_S)
                except (RuntimeError, multiprocessing.TimeoutError) as error:
                    yield point, error

    def _point(self, point: Point, port: int) -> Figures:
        agents = point.agents if IS_SIMULATED else max(1, round(point.agents * real_kv_tokens() / KV_TOKENS))
        load = Load(port, point, self.method, Writer(Tokenizer.from_file(str(smol_folder() / "tokenizer.json"))))
        psutil.cpu_percent()
        records = asyncio.run(load.apply(self.conversations, agents))
        cpu_busy = psutil.cpu_percent() / 100
        lines = (json.dumps(asdict(record) | {"arrivals": record.arrivals[:1]}) + "\n" for record in records)
        (self.folder / f"{point.name}.jsonl").write_text("".join(lines))
        return summarise(records, agents, self.method, bool(point.setup.max_hold_s), cpu_busy)


def _lose_replica(server: Server, replicas: int, kill_at: float, end_at: float) -> None:
    """Kills a Generate replica with its engine, and freezes each replacement as it starts, so that none serves."""
    if len(first := server.replicas("Generate")) != replicas:
        raise RuntimeError(f"{len(first)} Generate replicas are running instead of {replicas}.")
    lost = min(first, key=lambda process: process.pid)
    time.sleep(max(0, kill_at - time.monotonic()))
    for process in (lost, *lost.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    frozen: set[psutil.Process] = set()
    while time.monotonic() < end_at:
        for process in set(server.replicas("Generate")) - {*first, *frozen}:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
                frozen.add(process)
        time.sleep(1)
    for process in frozen:  # Or the server would wait for them when it stops.
        with suppress(psutil.NoSuchProcess):
            process.kill()
