"""32 clients that embed and rank through the real graph, beside sentence-transformers with all the texts in one call.

python -m benchmarks.pooling
"""

import asyncio
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import aiohttp
from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks.figures import spread
from tests.support.models import E5, MINI_LM, RANKER
from tests.support.server import ROOT, Server

CLIENTS, REPEATS, TEXTS = 32, 3, 512
TEXTS_PER_REQUEST = (1, 16)
QUERY = "How does a reply survive the loss of a replica?"


def passages() -> list[str]:
    """Of 40 to 160 words, as a splitter leaves them."""
    words, chance = (ROOT / "docs/architecture.md").read_text().split(), random.Random(0)
    starts = [chance.randrange(len(words) - 160) for _ in range(TEXTS)]
    return [" ".join(words[start : start + chance.randint(40, 160)]) for start in starts]


async def with_baton(url: str, model: str, texts: list[str], size: int) -> None:
    groups = iter([texts[start : start + size] for start in range(0, len(texts), size)])

    async def client() -> None:
        for group in groups:
            path, body = "/v1/embeddings", {"input": group, "encoding_format": "base64", "truncate_prompt_tokens": -1}
            if model == RANKER:
                path, body = "/v1/rerank", {"query": QUERY, "documents": group}
            async with http.post(path, json=body, raise_for_status=True) as response:
                reply = await response.json()
                assert len(reply.get("data") or reply["results"]) == len(group)

    async with aiohttp.ClientSession(url) as http:
        await asyncio.gather(*(client() for _ in range(CLIENTS)))


def rates(work: Callable[[list[str]], Any], texts: list[str]) -> list[float]:
    work(texts[:64])
    found = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        work(texts)
        found.append(len(texts) / (time.perf_counter() - began))
    return found


def compare(model: str, texts: list[str]) -> None:
    def ask(size: int, some: list[str]) -> None:
        asyncio.run(with_baton(server.url, model, some, size))

    with Server.baton(model, "--engine", "transformers") as server:
        server.wait_until_ready()
        ours = [rates(partial(ask, size), texts) for size in TEXTS_PER_REQUEST]
    if model == RANKER:
        ranker = CrossEncoder(model, device="cpu")
        theirs = rates(lambda some: ranker.predict([(QUERY, text) for text in some]), texts)
    else:
        theirs = rates(SentenceTransformer(model, device="cpu").encode, texts)
    cells = (f"{spread(each, 0)}, {statistics.median(each) / statistics.median(theirs):.2f} ×" for each in ours)
    print(f"| {model}", spread(theirs, 0), *cells, sep=" | ", end=" |\n", flush=True)


if __name__ == "__main__":
    for name in (MINI_LM, E5, RANKER):
        compare(name, passages())
