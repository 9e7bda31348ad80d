"""Whether several replicas' prefix caches serve conversations as well as one cache of their joint size.

    python -m benchmarks.routing

The replay engine keeps a cache of a given size, so this needs no GPU.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from benchmarks.figures import spread
from benchmarks.load import Workload, apply_load
from tests.support.models import smol_folder
from tests.support.server import Server

REPLICAS = 4
AGENTS = Workload(
    users=64,
    rounds=20,
    tokens=16,
    system_words=1000,
    prompt_words=200,
    turn_words=200,
    pause_s=0.5,
    fields={"stream_options": {"include_usage": True}},
)
CACHED_TOKENS = 320_000
"""Of all replicas together. The conversations end at about 275,000."""
LEAST_SHARE = 0.95
MAX_LOAD = 1.3


@contextmanager
def serving(replicas: int, callers: int) -> Iterator[Server]:
    engine_args = {"step_ms": 10, "max_cached_tokens": CACHED_TOKENS // replicas}
    model = {"source": str(smol_folder()), "engine": "replay", "engine_args": engine_args, "replicas": replicas}
    app = {
        "name": "baton",
        "import_path": "serve_app:build_app",
        "args": {"models": [model]},
        "deployments": [{"name": "Postprocess", "num_replicas": callers}],
    }
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder) / "config.yaml").write_text(yaml.safe_dump({"applications": [app]}))
        with Server.baton("--config", config) as server:
            server.wait_until_ready()
            yield server


def cached_share(server: Server, seed: str) -> float:
    users = asyncio.run(apply_load(server.port, "/v1/chat/completions", AGENTS, seed))
    replies = [reply for user in users for reply in user]
    return sum(reply.cached_tokens for reply in replies) / sum(reply.prompt_tokens for reply in replies)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    seeds = list(map(str, range(parser.parse_args().repeats)))
    with serving(1, 1) as server:
        alone = [cached_share(server, seed) for seed in seeds]
    print(f"1 replica: cached share {spread(alone, 3)}", flush=True)
    is_met = True
    for callers in (1, 2):
        shares, loads = [], []
        with serving(REPLICAS, callers) as server:
            for seed in seeds:
                before = len(server.requests())
                shares.append(cached_share(server, seed))
                server.wait_for(lambda enough=before + AGENTS.requests: len(server.requests()) >= enough, 30)
                served = Counter(line["replica"] for line in server.requests()[before:])
                loads.append(max(served.values()) / (AGENTS.requests / REPLICAS))
        ratios = [share / other for share, other in zip(shares, alone, strict=True)]
        is_met &= statistics.median(ratios) >= LEAST_SHARE and statistics.median(loads) <= MAX_LOAD
        print(
            f"{REPLICAS} replicas, {callers} of Postprocess: cached share {spread(shares, 3)}, "
            f"ratio {spread(ratios, 3)}, target at least {LEAST_SHARE}; "
            f"busiest replica {spread(loads, 2)} × the mean, target at most {MAX_LOAD}",
            flush=True,
        )
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
