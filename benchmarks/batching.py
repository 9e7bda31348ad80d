"""Eight concurrent requests beside the same eight in a row, on the Transformers engine through the real graph.

python -m benchmarks.batching
"""

import asyncio
import statistics
import sys
import time
import uuid

from openai import AsyncOpenAI

from tests.support.server import Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["tides", "bread", "chess", "volcanoes", "bicycles", "owls", "glass", "maps"]
TOKENS = 64
REPEATS = 3
TARGET = 0.5


async def ask(client: AsyncOpenAI, topic: str) -> None:
    reply = await client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": f"Write a paragraph about {topic}."}],
        temperature=0,
        max_tokens=TOKENS,
        extra_body={"ignore_eos": True, "cache_salt": uuid.uuid4().hex},  # Neither side gains from the prefix cache.
    )
    assert reply.usage.completion_tokens == TOKENS


async def compare(url: str) -> dict[str, list[float]]:
    runs: dict[str, list[float]] = {"in a row": [], "concurrent": []}
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=120) as client:
        await ask(client, "warming up")
        for _ in range(REPEATS):
            start = time.perf_counter()
            for topic in TOPICS:
                await ask(client, topic)
            middle = time.perf_counter()
            await asyncio.gather(*(ask(client, topic) for topic in TOPICS))
            runs["in a row"].append(middle - start)
            runs["concurrent"].append(time.perf_counter() - middle)
    return runs


def main() -> int:
    with Server.baton(MODEL, "--engine", "transformers", "--engine-arg", "dtype=float32") as server:
        server.wait_until_ready()
        runs = asyncio.run(compare(server.url))
    for name, values in runs.items():
        print(f"{name:10} {statistics.median(values):5.1f} s ({min(values):.1f} to {max(values):.1f})")
    ratio = statistics.median(runs["concurrent"]) / statistics.median(runs["in a row"])
    print(f"ratio      {ratio:5.2f} (target: under {TARGET})")
    return int(ratio >= TARGET)


if __name__ == "__main__":
    sys.exit(main())
