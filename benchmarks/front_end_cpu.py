"""Front-end CPU per token and per request, beside a graph that only moves tokens.

    python -m benchmarks.front_end_cpu --baseline FOLDER

FOLDER holds the baseline's `graph.py`, which serves `/carrier/` on port 8000. Without it only Baton is measured.
"""

import argparse
import asyncio
import statistics
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from benchmarks.load import Workload, apply_load
from deployments.model.files import locate, small_files
from serve_app.cli.cluster import check_port
from serve_app.environment import FAST_PATH
from tests.support.server import Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET = 1.5
LONG = Workload(users=64, rounds=2, tokens=256)
SHORT = Workload(users=32, rounds=20, tokens=8)
MEASURES = {
    "µs per token": (LONG, 1e6 / (LONG.requests * LONG.tokens)),
    "ms per request": (SHORT, 1e3 / SHORT.requests),
}


def cpu_seconds(server: Server) -> dict[int, float]:
    used = {}
    for process in server.processes():
        with suppress(psutil.Error):
            used[process.pid] = sum(process.cpu_times()[:2])
    return used


def measure(server: Server, path: str, workload: Workload) -> float:
    """The CPU time of every process of the server, Ray's own included."""
    before = cpu_seconds(server)
    asyncio.run(apply_load(server.port, path, workload))
    return sum(used - before.get(pid, 0) for pid, used in cpu_seconds(server).items())


def start(stack: ExitStack, baseline: Path | None) -> dict[str, tuple[Server, str]]:
    folder = small_files(locate(MODEL, None))
    baton = stack.enter_context(Server.baton(folder, "--name", "m", "--engine", "replay", "--engine-arg", "step_ms=10"))
    baton.wait_until_ready()
    servers = {"Baton": (baton, "/v1/chat/completions")}
    if baseline:
        check_port("127.0.0.1", 8000)
        env = FAST_PATH | {"MODEL": str(folder), "ENGINE": "ticker"}
        command = [sys.executable, str(baseline.absolute() / "graph.py")]
        bare = stack.enter_context(Server.on_plain_ray(command, 8000, env))
        bare.wait_for(lambda: "READY" in bare.log)
        servers["baseline"] = bare, "/carrier/"
    return servers


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", type=Path, metavar="FOLDER")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    missed = False
    with ExitStack() as stack:
        servers = start(stack, options.baseline)
        time.sleep(5)  # HAProxy reloads once more after the first reply.
        for server, path in servers.values():
            measure(server, path, Workload(users=32, rounds=4, tokens=16))
        for unit, (workload, scale) in MEASURES.items():
            runs: dict[str, list[float]] = {name: [] for name in servers}
            for _ in range(options.repeats):
                for name, (server, path) in servers.items():
                    runs[name].append(measure(server, path, workload) * scale)
            for name, values in runs.items():
                print(f"{name:9} {statistics.median(values):6.1f} {unit} ({min(values):.1f} to {max(values):.1f})")
            if options.baseline:
                ratio = statistics.median(runs["Baton"]) / statistics.median(runs["baseline"])
                missed |= ratio > TARGET
                print(f"ratio     {ratio:6.2f} (target: at most {TARGET})\n", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
