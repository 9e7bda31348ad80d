"""Turn 20 of conversations that add a 1080p screenshot in each turn, with Qwen3.5's template and processor.

It needs the simulated GPU's environment: see docs/performance.md.
"""

import asyncio
import base64
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import Any

import httpx2
from PIL import Image
from transformers import AutoProcessor

from benchmarks.figures import spread
from benchmarks.peers.model import NAME
from benchmarks.peers.servers import BATON, PYTHON, serving
from serve_app.api.chat.reader import read_chat
from serve_app.http.body import json_object
from tests.support.local import LocalGraph
from tests.support.models import load
from tests.support.vision import image_part, screenshot, small_qwen_folder, user

TURNS, CONVERSATIONS = 20, 5
ENGINE_ARGS = {"load_format": "dummy", "max_model_len": 65536, "enable_prefix_caching": True, "enforce_eager": True}

Parts = list[dict[str, Any]]


def bodies(shots: Parts) -> Iterator[bytes]:
    messages: Parts = []
    for number, shot in enumerate(shots):
        messages.append(user(shot, f"This is the screen after step {number}. What next?"))
        yield json.dumps({"model": NAME, "messages": messages, "max_tokens": 1, "stream": True}).encode()
        messages.append({"role": "assistant", "content": "Scroll down."})


def with_transformers(processor: Any, body: bytes) -> list[int]:
    messages = json.loads(body)["messages"]
    urls = [message["content"][0]["image_url"]["url"] for message in messages[::2]]
    images = [Image.open(BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]
    text = processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return list(processor(text=[text], images=images)["input_ids"][0])


async def preparing(folder: Path, conversations: list[Parts]) -> dict[str, list[float]]:
    """From the body's bytes to the ids and pixel values. For Baton, that is Ingress's and Preprocess's work."""
    graph, processor = LocalGraph(load(folder)), AutoProcessor.from_pretrained(folder)
    times: dict[str, list[float]] = {BATON: [], "Transformers' processor": []}
    for shots in conversations:
        for body in bodies(shots):
            began = time.perf_counter()
            prompt = await graph.pipeline.prepare(read_chat(json_object(body, ["messages"])).request(NAME))
            between = time.perf_counter()
        token_ids = with_transformers(processor, body)
        for name, seconds in zip(times, (between - began, time.perf_counter() - between), strict=True):
            times[name].append(1000 * seconds)
        assert token_ids == prompt.sequences[0].prompt_ids
    print(f"The last turn has {len(body) / 1e6:.1f} MB and {len(token_ids):,} tokens.")
    return times


def first_token_ms(client: httpx2.Client, body: bytes) -> float:
    began = time.perf_counter()
    reply = client.post("/v1/chat/completions", content=body, headers={"content-type": "application/json"})
    assert '"finish_reason":"length"' in reply.text, reply.text  # The first token is the only one.
    return 1000 * (time.perf_counter() - began)


def first_tokens(folder: Path, conversations: list[Parts]) -> dict[str, list[float]]:
    times = {}
    with tempfile.TemporaryDirectory() as scratch:
        (model := Path(scratch) / "model").symlink_to(folder)
        for name in (BATON, PYTHON):
            with (
                serving(name, model, ENGINE_ARGS, Path(scratch) / "log", family="qwen3_coder") as server,
                httpx2.Client(base_url=server.url, timeout=120, trust_env=False) as client,
            ):
                times[name] = [[first_token_ms(client, body) for body in bodies(shots)][-1] for shots in conversations]
    return times


def report(title: str, times: dict[str, list[float]]) -> None:
    ours, theirs = map(statistics.median, times.values())
    print(
        f"{title}, ms:", *(f"{name} {spread(values, 0)};" for name, values in times.items()), f"{ours / theirs:.2f} ×"
    )


def main() -> None:
    conversations = [[image_part(screenshot(c * TURNS + turn)) for turn in range(TURNS)] for c in range(CONVERSATIONS)]
    report("Preparing", asyncio.run(preparing(small_qwen_folder(), conversations)))
    report("First token", first_tokens(small_qwen_folder(), conversations))


if __name__ == "__main__":
    main()
