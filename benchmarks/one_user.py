"""One user of the Transformers engine through the real graph, beside Transformers' own `generate`, both in float32.

python -m benchmarks.one_user
"""

import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import httpx2
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.figures import spread
from tests.support.models import SMOL
from tests.support.server import Server

MESSAGES = [{"role": "user", "content": "Write a paragraph about tides."}]
TOKENS, REPEATS = 64, 3


@contextmanager
def core_taken() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def with_baton(client: httpx2.Client) -> None:
    body = {"messages": MESSAGES, "temperature": 0, "max_tokens": TOKENS, "ignore_eos": True, "stream": True}
    reply = client.post("/v1/chat/completions", json=body | {"cache_salt": uuid.uuid4().hex})
    assert '"finish_reason":"length"' in reply.text, reply.text


def with_generate(network: Any, inputs: Any, threads: int) -> None:
    torch.set_num_threads(threads)
    network.generate(**inputs, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False)


def speeds(answer: Callable[[], None]) -> dict[str, list[float]]:
    answer()
    found: dict[str, list[float]] = {"Quiet": [], "A core taken": []}
    for values, machine in zip(found.values(), (nullcontext(), core_taken()), strict=True):
        with machine:
            for _ in range(REPEATS):
                began = time.perf_counter()
                answer()
                values.append(TOKENS / (time.perf_counter() - began))
    return found


def main() -> None:
    with Server.baton(SMOL, "--engine", "transformers") as server:
        server.wait_until_ready()
        with httpx2.Client(base_url=server.url, timeout=120, trust_env=False) as client:
            ours = speeds(partial(with_baton, client))
    network = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    inputs = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    default, single = (speeds(partial(with_generate, network, inputs, n)) for n in (torch.get_num_threads(), 1))
    for name, values in ours.items():
        ratios = (f"{statistics.median(values) / statistics.median(other[name]):.2f} ×" for other in (default, single))
        print(f"| {name}", *(spread(side[name]) for side in (ours, default, single)), *ratios, sep=" | ", end=" |\n")


if __name__ == "__main__":
    main()
