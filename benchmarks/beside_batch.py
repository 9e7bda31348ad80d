"""Agents' first tokens with and without a batch of 10,000 lines, on one engine.

It needs the simulated GPU's environment: see docs/performance.md.
"""

import asyncio
import json
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from openai import AsyncOpenAI

from benchmarks.client import Client
from benchmarks.peers.model import NAME, SIZES, write_model
from benchmarks.peers.servers import BATON, serving

CHAT = "/v1/chat/completions"
LINES, AGENTS, SECONDS, ROUNDS = 10_000, 3, 30, 2
HISTORY_TOKENS, TURN_TOKENS, REPLY_TOKENS, PAUSE_S = 85_000, 700, 32, 1.5
WORDS = ["sea", "ship", "wind", "rain", "port", "land", "night", "light", "water", "stone"]
"""Each is one token."""

chance = random.Random(0)


def text(tokens: int) -> str:
    return " ".join(chance.choices(WORDS, k=tokens))


def batch_file() -> bytes:
    """Twenty instructions of 300 tokens, each with texts of 200 and replies of 64."""
    instructions = [text(300) for _ in range(20)]
    lines = []
    for number in range(LINES):
        messages = [{"role": "system", "content": chance.choice(instructions)}, {"role": "user", "content": text(200)}]
        body = {"model": NAME, "messages": messages, "max_tokens": 64, "ignore_eos": True}
        lines.append(json.dumps({"custom_id": str(number), "method": "POST", "url": CHAT, "body": body}))
    return "\n".join(lines).encode()


async def agent(port: int, history: list[dict[str, str]], seconds: float) -> list[float]:
    """Each turn adds to the same history, so that every phase has prompts of one length."""
    found, end = [], time.monotonic() + seconds
    with Client(port) as client:
        while not found or time.monotonic() < end:
            await asyncio.sleep(chance.uniform(0, 2 * PAUSE_S))
            messages = [*history, {"role": "user", "content": text(TURN_TOKENS)}]
            body = {"model": NAME, "messages": messages, "max_tokens": REPLY_TOKENS, "ignore_eos": True}
            reply = await client.stream(CHAT, body)
            assert reply.first_token_s
            found.append(1000 * reply.first_token_s)
    return found


async def measure(url: str, port: int) -> None:
    histories = [
        [{"role": "user", "content": text(1000)} for _ in range(HISTORY_TOKENS // 1000)] for _ in range(AGENTS)
    ]

    async def first_tokens(seconds: float) -> list[float]:
        return [ms for each in await asyncio.gather(*(agent(port, h, seconds) for h in histories)) for ms in each]

    async def answered() -> int:
        counts = (await sdk.batches.retrieve(batch.id)).request_counts
        assert not (counts and counts.failed)
        return counts.completed if counts else 0

    times: dict[str, list[float]] = {"Without a batch": [], "With the batch": []}
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as sdk:
        file = await sdk.files.create(file=("lines.jsonl", batch_file()), purpose="batch")
        create = partial(sdk.batches.create, input_file_id=file.id, endpoint=CHAT, completion_window="24h")
        batch = await create()
        await asyncio.sleep(15)
        print(f"Lines a second alone: {await answered() / 15:.1f}")
        print(f"First token, ms, of a new agent: {(await agent(port, histories[0], 0))[0]:.0f} beside that batch")
        await sdk.batches.cancel(batch.id)
        await asyncio.sleep(3)
        print(f"First token, ms, of a new agent: {(await agent(port, histories[1], 0))[0]:.0f} without it")
        await first_tokens(0)
        for _ in range(ROUNDS):
            times["Without a batch"] += await first_tokens(SECONDS)
            batch = await create()
            times["With the batch"] += await first_tokens(SECONDS)
            print(f"Lines a second beside the agents: {await answered() / SECONDS:.1f}")
            await sdk.batches.cancel(batch.id)
            await asyncio.sleep(3)
    figures = {name: np.array([np.median(ms), np.mean(ms), np.percentile(ms, 90)]) for name, ms in times.items()}
    figures["Ratio"] = figures["With the batch"] / figures["Without a batch"]
    for name, values in figures.items():
        print(
            f"| {name} | {len(times[name]) if name in times else ''}",
            *(f"{value:.2f}" for value in values),
            sep=" | ",
            end=" |\n",
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch) / "model").mkdir()
        model = write_model(folder, size := SIZES["8b"])
        with serving(BATON, model, size.engine_args, Path(scratch) / "log") as server:
            asyncio.run(measure(server.url, server.port))


if __name__ == "__main__":
    main()
