"""What the parts of the benchmark share: the sizes, the traffic and the servers."""

import asyncio
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.agent_traffic.apis import APIS, MODEL
from benchmarks.agent_traffic.history import History
from benchmarks.agent_traffic.traces import Traces
from benchmarks.agent_traffic.traffic import Request, Traffic
from benchmarks.client import Client, Reply
from tests.support.server import ROOT, Server

STAGES = ("Ingress", "Preprocess", "Postprocess", "Generate")
TIMEOUT_S = 600


@dataclass(frozen=True)
class Sizes:
    history: int = 90_000
    long_history: int = 900_000
    warm_turns: int = 20
    """In each repeat, as are the next two."""
    long_turns: int = 3
    cold_turns: int = 2
    conversations: int = 128
    growth_turns: int = 60
    memory_turns: int = 3000


REHEARSAL = Sizes(15_000, 30_000, 3, 1, 1, conversations=4, growth_turns=4, memory_turns=24)


def send_all(server: Server, requests: Sequence[Request]) -> list[Reply]:
    """One after another, with no pause."""

    async def send() -> list[Reply]:
        with Client(server.port) as client:
            async with asyncio.timeout(TIMEOUT_S):
                return [await request.send(client) for request in requests]

    return asyncio.run(send())


@dataclass(frozen=True)
class Setup:
    model: Path
    traces: Traces
    traffic: Traffic
    sizes: Sizes
    repeats: int
    baseline: Path | None
    cache_mib: int | None

    def history(self, script: str, tokens: int, seed: str) -> History:
        history = self.traffic.history(script, seed)
        history.grow_to(tokens, self.traces.steps(seed))
        return history

    @contextmanager
    def servers(self, stores: Sequence[str | None], step_ms: int = 0) -> Iterator[list[Server]]:
        """This checkout's server on the first store, and the baseline's on a second. None is a new SQLite file."""
        with ExitStack() as stack:
            servers = []
            for store, checkout in zip(stores, (ROOT, self.baseline), strict=False):
                store = store or f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/store.db"
                # The replay engine has no script and no prefix cache here, so it does not read the prompt.
                arguments = ["--name", MODEL, "--store", store, "--engine", "replay"]
                arguments += ["--engine-arg", f"step_ms={step_ms}", "--engine-arg", "max_model_len=2m"]
                if self.cache_mib and not servers:
                    arguments += ["--cache-mib", str(self.cache_mib)]
                servers.append(server := stack.enter_context(Server.baton(self.model, *arguments, checkout=checkout)))
                server.wait_until_ready()  # Two that start together can pick the same free port.
                history = self.traffic.history("ASCII", "start")
                send_all(server, [self.traffic.request(api, history) for api in APIS.values()])
            time.sleep(5)  # HAProxy reloads once more after the first reply.
            yield servers
