"""Many conversations at once on stored Responses, beside a stream that has nothing to do with them."""

import asyncio
import http.client
import json
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import cycle, islice, pairwise

from benchmarks.agent_traffic.apis import CHAT, MODEL, STORED
from benchmarks.agent_traffic.setup import TIMEOUT_S, Setup
from benchmarks.agent_traffic.table import Row
from benchmarks.agent_traffic.text import SCRIPTS
from benchmarks.agent_traffic.traffic import Request
from benchmarks.client import Client
from tests.support.server import Server

STEP_MS = 10
_TURNS = 4
_REPLY_TOKENS = 32
_SPINNERS = 4
_GAP_TARGET_MS = 250


@contextmanager
def _spinning(count: int) -> Iterator[None]:
    """Each process also ends by itself, in case this one is killed."""
    spin = f"import time\nend = time.monotonic() + {TIMEOUT_S}\nwhile time.monotonic() < end: pass"
    with ExitStack() as stack:
        for _ in range(count):
            # Linux shares the cores between sessions first. In this one, they would slow the clients most.
            process = subprocess.Popen([sys.executable, "-c", spin], start_new_session=True)
            stack.callback(stack.enter_context(process).kill)
        yield


def _listen(port: int, has_begun: threading.Event, is_over: threading.Event) -> list[float]:
    """When each piece of an endless stream came. It has a thread, so that the other clients do not delay it."""
    body = {"model": MODEL, "messages": [{"role": "user", "content": "Go."}], "max_tokens": 10**6, "stream": True}
    times = []
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_S)) as connection:
        connection.request("POST", CHAT.path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        while not is_over.is_set():
            if not response.read1() or response.status != 200:
                raise RuntimeError(f"The bystander's stream ended early, with the status {response.status}.")
            times.append(time.perf_counter())
            has_begun.set()
    return times


def _conversations(setup: Setup, seed: str) -> list[list[Request]]:
    conversations, steps = [], setup.traces.steps(seed)
    for number, script in zip(range(setup.sizes.conversations), cycle(SCRIPTS)):
        history = setup.history(script, setup.sizes.history, f"{seed} {number}")
        conversations.append(requests := [])
        for step in islice(steps, _TURNS):
            requests.append(setup.traffic.request(STORED, history, _REPLY_TOKENS))
            history.add(step)
    return conversations


async def _converse(port: int, conversations: list[list[Request]]) -> tuple[Counter[str], float]:
    """The failures, and when the last of the first turns ended. Those are cold."""
    failures, cold_until = Counter[str](), 0.0

    async def agent(requests: list[Request]) -> None:
        nonlocal cold_until
        for request in requests:
            try:
                with Client(port) as client:
                    async with asyncio.timeout_at(deadline):
                        await request.send(client)
            except (RuntimeError, OSError, EOFError) as error:
                failures[repr(error)[-200:]] += 1
            if request is requests[0]:
                cold_until = time.perf_counter()

    deadline = asyncio.get_running_loop().time() + TIMEOUT_S
    await asyncio.gather(*map(agent, conversations))
    return failures, cold_until


def crowd(setup: Setup, server: Server, database: str) -> Iterator[Row]:
    for spinners in (0, _SPINNERS):
        conversations = _conversations(setup, f"crowd {spinners}")
        has_begun, is_over = threading.Event(), threading.Event()
        with ThreadPoolExecutor(1) as pool, _spinning(spinners):
            listening = pool.submit(_listen, server.port, has_begun, is_over)
            try:
                has_begun.wait(30)
                started = time.perf_counter()
                failures, cold_until = asyncio.run(_converse(server.port, conversations))
                seconds = time.perf_counter() - started
            finally:
                is_over.set()
        title = f"{len(conversations)} conversations on {database}" + f", {spinners} processes spinning" * bool(
            spinners
        )
        figure = f"{failures.total()} of {len(conversations) * _TURNS} turns failed, in {seconds:.0f} s"
        figure += "".join(f". Such as: `{reason}`" for reason, _ in failures.most_common(1))
        yield Row(title, figure, "no failed turn", not failures)
        gaps = [(start, (end - start) * 1000) for start, end in pairwise(listening.result())]
        longest, warm = (max((ms for start, ms in gaps if start >= since), default=0) for since in (0, cold_until))
        verdict = () if spinners else (f"under {_GAP_TARGET_MS} ms", longest < _GAP_TARGET_MS)
        yield Row(
            "A bystander's longest gap meanwhile", f"{longest:,.0f} ms, {warm:,.0f} after the cold turns", *verdict
        )
