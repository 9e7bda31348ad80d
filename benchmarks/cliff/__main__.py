"""Replays coding agents against `vllm serve` and Baton, with ever more agents than the KV cache holds.

    SIMULATED_GPU='{}' python -m benchmarks.cliff FOLDER --jobs 4

On the simulated GPU, tokens, cache and time are scaled down together, as `scale.py` explains. All figures, and the
seconds in the options, are unscaled. On a real GPU nothing is scaled, and the counts of agents follow its cache.

FOLDER gets `figures.json`, `table.md`, `plot.png`, `details.png`, each point's requests and the servers' logs. Points
that are in `figures.json` are not measured again. The exit status is 1 if a point fails or a target is missed.
"""

import argparse
import hashlib
import importlib.util
import json
import signal
import sys
from dataclasses import asdict
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.agent_traffic.traces import Traces
from benchmarks.cliff.figures import Figures
from benchmarks.cliff.load import Method
from benchmarks.cliff.plot import plot
from benchmarks.cliff.points import POINTS, Point
from benchmarks.cliff.running import Run
from benchmarks.cliff.scale import Scale
from benchmarks.cliff.table import table
from benchmarks.cliff.targets import TARGETS, Measured
from benchmarks.peers.__main__ import hardware, versions
from serve_app.cli.cluster import has_gpu_device
from tests.support.models import REFERENCE_MODELS
from tests.support.vllm import IS_SIMULATED

_POSSIBLE = [point for point in POINTS if IS_SIMULATED or not (point.setup.is_mild or point.setup.replicas > 1)]


def read_options() -> argparse.Namespace:
    epilog = f"points: {' '.join(point.name for point in _POSSIBLE)}"
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, formatter_class=formatter)
    add, traces = parser.add_argument, REFERENCE_MODELS.parent / "agent-traffic" / "conversations.jsonl"
    scale, default = 20.0 if IS_SIMULATED else 1.0, "default: %(default)s"
    add("folder", type=Path, metavar="FOLDER")
    add("--points", nargs="*", default=["*"], metavar="NAME", help="names or patterns; with none, only the report")
    add("--again", action="store_true", help="measure those points even if FOLDER has them")
    add("--jobs", type=int, default=1, metavar="N", help=f"how many engines work at once; {default}")
    add("--traces", type=Path, default=traces, metavar="FILE", help=default)
    add("--seed", type=int, default=0, metavar="N", help=default)
    add("--warm-up", type=float, default=600.0, metavar="SECONDS", help=default)
    add("--duration", type=float, default=3600.0, metavar="SECONDS", help=f"after the warm-up; {default}")
    add("--token-scale", type=float, default=scale, metavar="N", help=f"divides the tokens and the cache; {default}")
    add("--time-scale", type=float, default=scale, metavar="N", help=f"divides all times; {default}")
    options = parser.parse_args()
    if min(options.jobs, options.duration, options.token_scale, options.time_scale) < 1 or options.warm_up < 0:
        parser.error("--jobs, --duration and the scales must be at least 1, and --warm-up at least 0.")
    if unknown := [name for name in options.points if not _matching([name])]:
        parser.error(f"No point is named {unknown[0]!r}. --help lists them.")
    if not options.traces.is_file():
        parser.error(f"There are no traces at {options.traces}. Name their conversations.jsonl with --traces.")
    if not importlib.util.find_spec("vllm"):
        parser.error("vLLM is not installed. Run `make install LOCK=vllm`, or `make install-simulated`.")
    if not IS_SIMULATED and not has_gpu_device():
        parser.error("There is no GPU. For the simulated one, set SIMULATED_GPU='{}'.")
    if not IS_SIMULATED and max(options.jobs, options.token_scale, options.time_scale) > 1:
        parser.error("--jobs and the scales need the simulated GPU.")
    return options


def _matching(patterns: list[str]) -> list[Point]:
    return [point for point in _POSSIBLE if any(fnmatch(point.name, pattern) for pattern in patterns)]


def report(measured: Measured, setting: str, method: Method, folder: Path) -> str:
    scale = (
        f"Tokens were divided by {method.scale.tokens:g} and times by {method.scale.time:g}, and are converted back."
    )
    seconds = f"Each point is one run of {method.duration_s:,g} s after {method.warm_up_s:,g} s of warm-up."
    text = f"{setting}. {scale if IS_SIMULATED else ''} {seconds}\n\n{table(measured)}"
    (folder / "table.md").write_text(text)
    gpu = "Simulated GPU" if IS_SIMULATED else hardware().rpartition(",")[0]
    plot(measured, f"{gpu}: recorded coding agents on official vLLM, with no hints", folder)
    return text


def main() -> int:
    options = read_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the running servers are stopped too.
    try:
        conversations = Traces(options.traces).conversations
    except (ValueError, KeyError, TypeError) as error:
        sys.exit(f"{options.traces} does not hold traces: {error!r}")
    method = Method(Scale(options.token_scale, options.time_scale), options.seed, options.warm_up, options.duration)
    setting, traces = f"Hardware: {hardware()}; {versions()}", hashlib.sha256(options.traces.read_bytes()).hexdigest()
    described = {"setting": setting, "traces": traces, **asdict(method)}
    options.folder.mkdir(parents=True, exist_ok=True)
    file = options.folder / "figures.json"
    saved = json.loads(file.read_text()) if file.exists() else {"method": described, "points": {}}
    if saved["method"] != described:
        sys.exit(f"{file} is from other hardware or settings. Name another folder.")
    measured, has_failed = {name: Figures(**figures) for name, figures in saved["points"].items()}, False
    points = [point for point in _matching(options.points) if options.again or point.name not in measured]
    for point, figures in Run(options.folder, method, conversations).measure(points, options.jobs):
        if isinstance(figures, Exception):
            has_failed = True
            print(f"{point.name} failed: {figures!r}", flush=True)
            continue
        measured[point.name], saved["points"][point.name] = figures, asdict(figures)
        file.write_text(json.dumps(saved, indent=1))
        summary = f"{figures.tokens_per_s:,.0f} tokens/s, {figures.hits:.2f} hits, {figures.failed} failed"
        print(f"{point.name}: {summary}, CPU {figures.cpu_busy:.0%} busy", flush=True)
    print(report(measured, setting, method, options.folder))
    return int(has_failed or any(target.is_met(measured) is False for target in TARGETS))


if __name__ == "__main__":
    sys.exit(main())
