"""Baton beside both front ends of `vllm serve`, in turns and on the same engine arguments.

    python -m benchmarks.peers FOLDER

It uses the simulated GPU if `SIMULATED_GPU` is set. FOLDER gets `table.md`, `plot.png`, the figures and the servers'
logs. A run that was cut goes on where it stopped.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from benchmarks.peers import report, work
from benchmarks.peers.model import SIZES, write_model
from benchmarks.peers.servers import SERVERS, serving
from serve_app.cli.cluster import has_gpu_device
from tests.support.vllm import IS_SIMULATED


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--size", choices=SIZES, default="8b", help="`tiny` is a rehearsal, and has no targets")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=list(SERVERS))
    parser.add_argument(
        "--rows", nargs="+", choices=work.UNITS, default=list(work.UNITS), metavar="TITLE", help="of: %(choices)s"
    )
    parser.add_argument("--engine-arg", action="append", default=[], metavar="KEY=VALUE", help="for all servers")
    options = parser.parse_args()
    if options.repeats < 1 or not all("=" in pair for pair in options.engine_arg):
        parser.error("--repeats must be at least 1, and each --engine-arg must be KEY=VALUE.")
    if not importlib.util.find_spec("vllm"):
        parser.error("vLLM is not installed. Run `make install LOCK=vllm`, or `make install-simulated`.")
    if not IS_SIMULATED and not has_gpu_device():
        parser.error("There is no GPU. For the simulated one, set SIMULATED_GPU='{}'.")
    return options


def hardware() -> str:
    gpu = "no NVIDIA GPU"
    with suppress(OSError, subprocess.CalledProcessError):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        gpu = subprocess.run(query, capture_output=True, text=True, check=True).stdout.splitlines()[0]
    if IS_SIMULATED:
        gpu = f"simulated GPU {os.environ['SIMULATED_GPU']}"
    return f"{gpu}, {os.cpu_count()} cores"


def versions() -> str:
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("vllm", "ray"))


def take_turn(
    name: str, repeat: int, titles: list[str], options: argparse.Namespace, engine_args: dict[str, Any]
) -> dict[str, float]:
    size, figures = SIZES[options.size], {}
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(work.LOADERS) as pool:
        (model := Path(folder) / "model").mkdir()
        log = options.folder / f"{name}-{repeat}.log"
        with serving(SERVERS[name], write_model(model, size), engine_args, log) as server:
            for title in titles:
                if title == work.CONFIRMED:
                    figure = work.confirm(server.port, model, size.divisor)
                else:
                    figure = work.measure(pool, server.port, work.ROWS[title], size.divisor, f"{title} {repeat}")
                figures[title] = figure
                print(f"{SERVERS[name]}, run {repeat}. {title}: {figure:,.1f} {work.UNITS[title]}", flush=True)
    return figures


def main() -> int:
    options = read_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the running server is stopped too.
    given = (pair.split("=", 1) for pair in options.engine_arg)
    engine_args = SIZES[options.size].engine_args | {key.replace("-", "_"): yaml.safe_load(v) for key, v in given}
    method = {"setting": f"Shape {options.size}; {hardware()}; {versions()}", "engine_args": engine_args}
    options.folder.mkdir(parents=True, exist_ok=True)
    file = options.folder / "figures.json"
    saved = json.loads(file.read_text()) if file.exists() else {"method": method, "turns": {}}
    if saved["method"] != method:
        sys.exit(f"{file} is from other hardware or settings. Name another folder.")
    turns, repeats = saved["turns"], range(1, options.repeats + 1)
    titles = [title for title in work.UNITS if title in options.rows]
    for repeat in repeats:
        for name in options.servers:
            measured = turns.setdefault(f"{name} {repeat}", {})
            if missing := [title for title in titles if title not in measured]:
                measured |= take_turn(name, repeat, missing, options, engine_args)
                file.write_text(json.dumps(saved, indent=1))
    figures = {
        title: {SERVERS[name]: [turns[f"{name} {repeat}"][title] for repeat in repeats] for name in options.servers}
        for title in titles
    }
    table, is_met = report.table(figures, has_targets=options.size == "8b")
    text = f"{method['setting']}. Median and range of {options.repeats}. Engine: `{json.dumps(engine_args)}`\n\n{table}"
    (options.folder / "table.md").write_text(text)
    report.plot(figures, method["setting"], options.folder / "plot.png")
    print(text)
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
