"""What a coding agent's turn costs, on the real graph with the replay engine and Kimi K2.5's tokenizer and template.

    python -m benchmarks.agent_traffic --baseline FOLDER

FOLDER is a checkout of an earlier commit, which runs beside this one in the same environment. Without it, the rows
whose target is a ratio to it are measured but not judged. The exit status is 1 if a target is missed.

The parts:
  warm    CPU for a turn whose history the server has just seen
  long    the same with ten times the history
  cold    CPU for a turn whose history is new to the server
  stored  CPU for a stored response against an unstored one
  growth  how much the store grows for a turn
  crowd   128 conversations at once on stored Responses, also on a busy machine
  memory  each replica's memory over 3,000 turns
"""

import argparse
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.agent_traffic import cpu, crowd, growth, memory
from benchmarks.agent_traffic.apis import APIS
from benchmarks.agent_traffic.setup import REHEARSAL, Setup, Sizes
from benchmarks.agent_traffic.table import HEAD, Row
from benchmarks.agent_traffic.text import SCRIPTS
from benchmarks.agent_traffic.traces import Traces
from benchmarks.agent_traffic.traffic import Traffic
from tests.support.models import KIMI, REFERENCE_MODELS, load
from tests.support.postgres import Postgres

PARTS = (*cpu.TURNS, "stored", "growth", "crowd", "memory")
DATABASES = ("SQLite", "PostgreSQL")


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, traces = parser.add_argument, REFERENCE_MODELS.parent / "agent-traffic" / "conversations.jsonl"
    add("--baseline", type=Path, metavar="FOLDER")
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--apis", nargs="+", choices=APIS, default=list(APIS), help="for warm, long and cold")
    add("--scripts", nargs="+", choices=SCRIPTS, default=["ASCII", "Chinese"], help="for warm, long and cold")
    add("--databases", nargs="+", choices=DATABASES, default=DATABASES, help="for growth and crowd")
    add("--repeats", type=int, default=3, help="of each measurement of CPU")
    add("--cache-mib", type=int, metavar="N", help="the setting of this checkout's server")
    add("--traces", type=Path, default=traces, metavar="FILE", help="default: %(default)s")
    add("--model", type=Path, default=REFERENCE_MODELS / KIMI, metavar="FOLDER", help="default: %(default)s")
    add("--rehearse", action="store_true", help="with tiny sizes, whose figures mean nothing")
    options = parser.parse_args()
    if sys.platform != "linux":
        parser.error("It needs Linux, for HAProxy and the CPU clocks of other processes.")
    if options.repeats < 1 or (options.cache_mib is not None and options.cache_mib < 1):
        parser.error("--repeats and --cache-mib must be at least 1.")
    if not options.traces.is_file():
        parser.error(f"There are no traces at {options.traces}. Name their conversations.jsonl with --traces.")
    if not options.model.is_dir():
        parser.error(f"{options.model} is missing. Name a folder with Kimi K2.5's tokenizer and template with --model.")
    if options.baseline and not (options.baseline / "serve_app" / "__main__.py").is_file():
        parser.error(f"{options.baseline} is not a checkout of Baton. Make one with `git archive COMMIT | tar -x`.")
    return options


def cpu_rows(setup: Setup, options: argparse.Namespace) -> Iterator[Row]:
    parts = [part for part in cpu.TURNS if part in options.parts]
    with setup.servers([None, None] if setup.baseline and parts else [None]) as servers:
        yield cpu.at_rest(servers)
        for part in parts:
            yield from cpu.turns(setup, servers, part, options.apis, options.scripts)
        if "stored" in options.parts:
            yield from cpu.stored(setup, servers[0])


def store_rows(setup: Setup, parts: list[str], database: str) -> Iterator[Row]:
    with ExitStack() as stack:
        if database == "SQLite":
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            count = 2 if setup.baseline and "growth" in parts else 1
            stores = [f"sqlite:///{folder}/{number}.db" for number in range(count)]
        else:
            # No target here is a ratio, and a baseline may need another driver than this environment has.
            stores = [stack.enter_context(Postgres(durable=True)).new_database()]
        servers = stack.enter_context(setup.servers(stores, crowd.STEP_MS))
        if "growth" in parts:
            yield from growth.growth(setup, servers, stores, database)
        if "crowd" in parts:
            for baseline in servers[1:]:
                baseline.stop()
            yield from crowd.crowd(setup, servers[0], database)


def rows(setup: Setup, options: argparse.Namespace) -> Iterator[Row]:
    if {*cpu.TURNS, "stored"} & {*options.parts}:
        yield from cpu_rows(setup, options)
    if {"growth", "crowd"} & {*options.parts}:
        for database in options.databases:
            yield from store_rows(setup, options.parts, database)
    if "memory" in options.parts:
        with setup.servers([None]) as [server]:
            yield from memory.memory(setup, server)


def main() -> int:
    options = read_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped too.
    try:
        traces = Traces(options.traces)
    except (ValueError, KeyError, TypeError) as error:
        sys.exit(f"{options.traces} does not hold traces: {error!r}")
    model, baseline = options.model.absolute(), options.baseline and options.baseline.absolute()
    traffic, sizes = Traffic(load(model).tokenizer.encode), REHEARSAL if options.rehearse else Sizes()
    setup = Setup(model, traces, traffic, sizes, options.repeats, baseline, options.cache_mib)
    print(f"{'A rehearsal. ' * options.rehearse}CPU is the median of {options.repeats}, with the range.\n\n{HEAD}")
    missed = 0
    with closing(rows(setup, options)) as measured:
        for row in measured:
            print(row, flush=True)
            missed += row.is_met is False
    print(f"\nTargets missed: {missed}")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
