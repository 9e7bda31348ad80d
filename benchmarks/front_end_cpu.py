"""Front-end CPU per token and per request, beside a graph that only moves tokens.

    python -m benchmarks.front_end_cpu --baseline FOLDER

FOLDER holds the baseline's `graph.py`, which serves `/carrier/` on port 8000. Without it only Baton is measured.
"""

import argparse
import asyncio
import itertools
import json
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from benchmarks.figures import spread
from benchmarks.load import WORDS, Workload, apply_load
from serve_app.cli.cluster import check_port
from serve_app.settings.environment import FAST_PATH
from tests.support.models import load, smol_folder, write_script
from tests.support.server import Server

CHAT = "/v1/chat/completions"
BASELINE = "/carrier/"
LONG = Workload(users=64, rounds=2, tokens=256)
SHORT = Workload(users=32, rounds=20, tokens=8)
WARM_UP = Workload(users=32, rounds=3, tokens=16)
TEXT = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
TOOLS = [{"type": "function", "function": {"name": "write_log", "description": "Write it down.", "parameters": TEXT}}]
CALLING = replace(LONG, fields={"tools": TOOLS, "ignore_eos": False})
_SEEDS = itertools.count()


@dataclass(frozen=True)
class Comparison:
    unit: str
    scale: float
    target: float
    workload: Workload
    rows: dict[str, tuple[str, Workload]]


COMPARISONS = {
    "token": Comparison(
        "µs per token",
        1e6 / (LONG.requests * LONG.tokens),
        1.0,
        LONG,
        {
            "Chat": (CHAT, LONG),
            "Responses": ("/v1/responses", replace(LONG, fields={"store": False})),
            "Messages": ("/v1/messages", LONG),
            "Chat, a tool call": (CHAT, CALLING),
        },
    ),
    "request": Comparison("ms per request", 1e3 / SHORT.requests, 0.7, SHORT, {"Chat": (CHAT, SHORT)}),
}


def cpu_seconds(server: Server) -> dict[int, float]:
    used = {}
    for process in server.processes():
        with suppress(psutil.Error):
            used[process.pid] = sum(process.cpu_times()[:2])
    return used


def measure(server: Server, path: str, workload: Workload) -> float:
    """The CPU time of every process of the server, Ray's own included. The prompts are new, so no cache has them."""
    before = cpu_seconds(server)
    asyncio.run(apply_load(server.port, path, workload, str(next(_SEEDS))))
    return sum(used - before.get(pid, 0) for pid, used in cpu_seconds(server).items())


def long_call() -> str:
    """A call that is as long as the other replies, with its end token."""
    encode, count = load().tokenizer.encode, 0
    while True:
        call = {"name": "write_log", "arguments": {"text": " ".join((WORDS * LONG.tokens)[:count])}}
        if len(encode(text := f"<tool_call>\n{json.dumps(call)}\n</tool_call>")) + 1 >= LONG.tokens:
            return text
        count += 1


def start_baton(stack: ExitStack) -> Server:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    script = write_script(folder / "script.jsonl", [{"when": "write_log", "output": long_call()}])
    arguments = ["--engine", "replay", "--engine-arg", "step_ms=10", "--engine-arg", f"script={script}"]
    baton = stack.enter_context(Server.baton(smol_folder(), *arguments))
    baton.wait_until_ready()
    fields = CALLING.fields | {"stream_options": {"include_usage": True}}
    [[reply]] = asyncio.run(apply_load(baton.port, CHAT, replace(CALLING, users=1, rounds=1, fields=fields)))
    if not reply.has_call or reply.output_tokens != LONG.tokens:
        raise RuntimeError(f"The scripted call is not what the figures assume: {reply}")
    return baton


def start_baseline(stack: ExitStack, folder: Path) -> Server:
    check_port("127.0.0.1", 8000)
    env = FAST_PATH | {"MODEL": str(smol_folder()), "ENGINE": "ticker"}
    bare = stack.enter_context(Server.on_plain_ray([sys.executable, str(folder.absolute() / "graph.py")], 8000, env))
    bare.wait_for(lambda: "READY" in bare.log)
    return bare


def compare(comparison: Comparison, baton: Server, bare: Server | None, repeats: int) -> bool:
    """Whether the target was met. The machine's speed drifts, so a run is set against the baseline's around it."""
    rows = {name: (baton, *row) for name, row in comparison.rows.items()}
    baseline = {"Baseline": (bare, BASELINE, comparison.workload)} if bare else {}
    time.sleep(5)  # HAProxy reloads once more after the first reply.
    for server, path, workload in (rows | baseline).values():
        measure(server, path, replace(WARM_UP, fields=workload.fields))
    runs: dict[str, list[float]] = {name: [] for name in rows | baseline}
    for order in [baseline] + [rows | baseline] * repeats:
        for name, row in order.items():
            runs[name].append(measure(*row) * comparison.scale)
    around = [statistics.mean(runs["Baseline"][run : run + 2]) for run in range(repeats)] if bare else []
    is_met = True
    for name, values in runs.items():
        line = f"{name:18} {spread(values):>22} {comparison.unit}"
        if around and name in rows:
            ratios = [value / other for value, other in zip(values, around, strict=True)]
            is_met &= statistics.median(ratios) <= comparison.target
            line += f"   ratio {spread(ratios, 2)}, target at most {comparison.target}"
        print(line, flush=True)
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", type=Path, metavar="FOLDER")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--per", choices=COMPARISONS, help="only one of the two comparisons")
    options = parser.parse_args()
    with ExitStack() as stack:
        baton = start_baton(stack)
        bare = start_baseline(stack, options.baseline) if options.baseline else None
        chosen = [COMPARISONS[options.per]] if options.per else COMPARISONS.values()
        met = [compare(comparison, baton, bare, options.repeats) for comparison in chosen]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
