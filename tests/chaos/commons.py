"""A graph that several keys share, with one replica of each stage, and a bystander who measures what it gets."""

import asyncio
import json
import sys
import time
from contextlib import aclosing, asynccontextmanager
from itertools import count

from tests.chaos.scenarios import Arena
from tests.chaos.traffic import APIS, SCHEMA, request, script, session
from tests.support.cluster import front_application, model_application
from tests.support.models import write_script
from tests.support.scripted import TEMPLATE, call

KEYS = ("loud", "quiet", "ops")
ECHO = "tide " * 800


class Commons(Arena):
    def __init__(self, folder):
        super().__init__(folder, users=0, verses=0)
        lines = [{"when": "(key)", "output": call("note", **{"a" * 40 + "!": 1})}, {"when": "(echo)", "output": ECHO}]
        self._script = write_script(folder / "script.jsonl", script(11) + lines)

    def deploy(self):
        engine_args = {"script": self._script, "step_ms": 20, "max_model_len": 131_072, "max_num_seqs": 256}
        engine_args["max_cached_tokens"] = 20_000_000
        model = model_application("m", family="qwen3", chat_template=TEMPLATE, engine_args=engine_args)
        store = f"sqlite:///{self.folder}/store.db"
        self.write(front_application([], store=store, keys={"ops": {"admin": True}}), model)
        self._counts = (1, 1, 1, 1)


@asynccontextmanager
async def commons(folder):
    made = Commons(folder)
    made.deploy()
    with made.start(nodes=1, env={"BATON_API_KEYS": ",".join(f"{name}={name}" for name in KEYS)}):
        await made.whole()
        async with bystander(made.server.url):  # What is loaded on first use must not count against a row.
            await asyncio.sleep(4)
        yield made


@asynccontextmanager
async def bystander(url):
    """Gives a dict, which has the longest waits once the block has ended. Its process has nothing else to do."""
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(sys.executable, "-m", __name__, url, **pipes)
    await process.stdout.readline()
    measured = {}
    try:
        yield measured
    finally:
        measured |= json.loads((await process.communicate(b"\n"))[0])


async def _watch(url):
    worst = {"gap_s": 0, "first_s": 0, "health_s": 0, "failed": [], "asked": 0}

    async def arrivals(path, body):
        async with http.post(path, json={"model": "m", "stream": True} | body) as response:
            response.raise_for_status()
            async for line in response.content:
                if b'"error":{' in line:
                    raise ValueError(line)
                if b"wave" in line or path == "/v1/completions":
                    yield time.monotonic()

    async def listen():
        last = None
        async for now in arrivals("/v1/completions", {"prompt": "x", "max_tokens": 100_000}):
            if last is None:
                print(flush=True)
            worst["gap_s"], last = max(worst["gap_s"], now - (last or now)), now

    async def ask():
        """On each API in turn. Chat's format is new each time, so it needs a grammar of its own."""
        for number in count():
            path, body = request(APIS[number % 3], "prose")
            if "response_format" in body:
                schema = SCHEMA | {"properties": {"log": {"const": time.time_ns()}}}
                body["response_format"] = {"type": "json_schema", "json_schema": {"name": "log", "schema": schema}}
            started = time.monotonic()
            async with aclosing(arrivals(path, body)) as times:
                worst["first_s"] = max(worst["first_s"], await anext(times) - started)
            started = time.monotonic()
            (await http.get("/health")).raise_for_status()
            worst["health_s"], worst["asked"] = max(worst["health_s"], time.monotonic() - started), number + 1
            if is_over.done():
                return
            await asyncio.sleep(0.1)

    async with session(url, "quiet") as http:
        is_over = asyncio.create_task(asyncio.to_thread(sys.stdin.readline))
        listening, asking = asyncio.create_task(listen()), asyncio.create_task(ask())
        await asyncio.wait([asking, is_over])
        await asyncio.sleep(0.3)  # A gap ends only with the next token.
        worst["failed"] = [repr(task.exception()) for task in (listening, asking) if task.done() and task.exception()]
        listening.cancel()
    print(json.dumps(worst))


if __name__ == "__main__":
    asyncio.run(_watch(sys.argv[1]))
