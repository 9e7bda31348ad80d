"""The workloads, and the figure that each gives."""

import asyncio
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchmarks.client import Reply
from benchmarks.load import WORDS, Workload, apply_load
from benchmarks.peers.model import NAME
from benchmarks.peers.servers import PYTHON, RUST, VLLM, flags
from serve_app.settings.environment import NO_OUTSIDE_CONTACTS

CHAT = "/v1/chat/completions"
LOADERS = max(1, min(4, (os.cpu_count() or 1) // 4))
"""Processes that send the load. One cannot read 10,000 events a second without delaying some."""

_FIELDS = {"model": NAME, "temperature": 1, "stream_options": {"include_usage": True}}
_WORD_LIST = {"type": "array", "items": {"enum": WORDS}, "minItems": 30, "maxItems": 30}
_SCHEMA = {"type": "object", "properties": {"words": _WORD_LIST}, "required": ["words"], "additionalProperties": False}
_CALLING = {
    "tools": [{"type": "function", "function": {"name": "write_log", "parameters": _SCHEMA, "strict": True}}],
    "tool_choice": "required",  # Random weights write no call unless a grammar makes them.
    "parallel_tool_calls": False,
    "ignore_eos": False,
}

Users = list[list[Reply]]


def _tokens_per_second(users: Users, seconds: float) -> float:
    return sum(reply.output_tokens for user in users for reply in user) / seconds


def _requests_per_second(users: Users, seconds: float) -> float:
    return sum(map(len, users)) / seconds


def _first_token_ms(users: Users, _seconds: float) -> float:
    """Without each user's first request, which opens the connection and fills the cache."""
    return 1000 * statistics.median(reply.first_token_s or reply.seconds for user in users for reply in user[1:])


@dataclass(frozen=True)
class Target:
    min_ratio: float = 0
    max_ratio: float = float("inf")
    max_difference: float = float("inf")


@dataclass(frozen=True)
class Row:
    unit: str
    figure: Callable[[Users, float], float]
    workload: Workload
    targets: dict[str, Target] = field(default_factory=dict)
    """Baton's, against each peer."""


LONG = "Long replies"
CONFIRMED = "Long replies, by `vllm bench serve`"
ROWS = {
    LONG: Row(
        "tokens/s",
        _tokens_per_second,
        Workload(users=256, rounds=1, tokens=512),
        {RUST: Target(min_ratio=0.97), PYTHON: Target(min_ratio=1)},
    ),
    "Short replies": Row(
        "requests/s", _requests_per_second, Workload(users=64, rounds=12, tokens=8), {PYTHON: Target(min_ratio=1)}
    ),
    "Tool calls": Row("tokens/s", _tokens_per_second, Workload(users=64, rounds=2, tokens=256, fields=_CALLING)),
    "One user, short prompt": Row(
        "ms to the first token",
        _first_token_ms,
        Workload(users=1, rounds=31, tokens=8, prompt_words=20),
        {PYTHON: Target(max_difference=5)},
    ),
    "Growing conversations": Row(
        "ms to the first token",
        _first_token_ms,
        Workload(users=32, rounds=10, tokens=32, system_words=2000, turn_words=400, pause_s=0.5),
    ),
    "Cached long history": Row(
        "ms to the first token",
        _first_token_ms,
        Workload(users=1, rounds=9, tokens=8, history_words=60_000, turn_words=200, prompt_words=200),
        {RUST: Target(max_ratio=1), PYTHON: Target(max_ratio=0.5)},
    ),
    "Agents' turns": Row(
        "ms to the first token",
        _first_token_ms,
        Workload(users=4, rounds=11, tokens=32, history_words=85_000, turn_words=700, prompt_words=700, pause_s=1),
    ),
}
UNITS = {name: row.unit for name, row in ROWS.items()} | {CONFIRMED: "tokens/s"}


def _scaled(workload: Workload, divisor: int) -> Workload:
    users, history_words = max(1, workload.users // divisor), workload.history_words // divisor
    return replace(workload, users=users, history_words=history_words, fields=_FIELDS | workload.fields)


def _load(port: int, workload: Workload, seed: str, first_user: int) -> Users:
    return asyncio.run(apply_load(port, CHAT, workload, seed, first_user))


def _run(pool: ProcessPoolExecutor, port: int, workload: Workload, seed: str) -> tuple[Users, float]:
    share = -(-workload.users // LOADERS)
    started = time.perf_counter()
    parts = [
        pool.submit(_load, port, replace(workload, users=min(share, workload.users - first)), seed, first)
        for first in range(0, workload.users, share)
    ]
    return [user for part in parts for user in part.result()], time.perf_counter() - started


def _check(workload: Workload, users: Users) -> None:
    """A server that did less than it was asked would look fast."""
    for user in users:
        for turn, reply in enumerate(user):
            if "tools" in workload.fields:
                is_right = reply.has_call and reply.output_tokens > 0
            else:
                is_right = reply.output_tokens == workload.tokens
            if turn and workload.history_words:
                is_right &= reply.cached_tokens >= 0.9 * workload.history_words
            if not is_right:
                raise RuntimeError(f"A reply is not what the figure assumes: {reply}")


def measure(pool: ProcessPoolExecutor, port: int, row: Row, divisor: int, seed: str) -> float:
    workload = _scaled(row.workload, divisor)
    _run(pool, port, replace(workload, rounds=2, tokens=8, history_words=0), f"warm {seed}")
    users, seconds = _run(pool, port, workload, seed)
    _check(workload, users)
    return row.figure(users, seconds)


def confirm(port: int, model: Path, divisor: int) -> float:
    """The long replies again, from a load generator that is not Baton's."""
    workload = _scaled(ROWS[LONG].workload, divisor)
    with tempfile.TemporaryDirectory() as folder:
        arguments = {
            "backend": "openai-chat",
            "base_url": f"http://127.0.0.1:{port}",
            "endpoint": CHAT,
            "model": NAME,
            "tokenizer": str(model),
            "dataset_name": "random",
            "random_input_len": workload.prompt_words,
            "random_output_len": workload.tokens,
            "num_prompts": workload.requests,
            "max_concurrency": workload.users,
            "temperature": 1,
            "ignore_eos": True,
            "save_result": True,
            "result_dir": folder,
            "result_filename": "result.json",
        }
        command = [*VLLM, "bench", "serve", *flags(arguments)]
        done = subprocess.run(command, env=os.environ | NO_OUTSIDE_CONTACTS, capture_output=True, timeout=600)
        if done.returncode:
            raise RuntimeError(f"`vllm bench serve` failed:\n{done.stderr.decode()[-2000:]}")
        result = json.loads((Path(folder) / "result.json").read_text())
    if result["total_output_tokens"] != workload.requests * workload.tokens:
        raise RuntimeError(f"`vllm bench serve` did not get every token:\n{done.stdout.decode()[-2000:]}")
    return float(result["output_throughput"])
