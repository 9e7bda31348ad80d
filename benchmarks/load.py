"""Closed-loop load: each user sends its next request when the last one has ended."""

import asyncio
import random
from dataclasses import dataclass, field
from typing import Any

from benchmarks.client import Client, Reply

WORDS = ["the", "of", "and", "harbour", "water", "boat", "tide", "wall", "small", "wait", "old", "near", "out", "in"]
"""Each is one token of SmolLM2's."""
TIMEOUT_S = 300
_OLD_EXCHANGE_WORDS = 600


@dataclass(frozen=True)
class Workload:
    users: int
    rounds: int
    tokens: int
    prompt_words: int = 400
    fields: dict[str, Any] = field(default_factory=dict)
    turn_words: int = 0
    """Above 0, a user's requests are one conversation, to which each adds so many words."""
    system_words: int = 0
    """Of a system prompt that all users share."""
    history_words: int = 0
    """Of turns that a user's first request already holds."""
    pause_s: float = 0
    """The longest wait before a request, as for an agent's tool."""

    @property
    def requests(self) -> int:
        return self.users * self.rounds


def words(chance: random.Random, count: int) -> str:
    return " ".join(chance.choices(WORDS, k=count))


def _exchange(chance: random.Random, count: int) -> list[dict[str, str]]:
    """Not the real answer, so that every server gets the same prompts."""
    return [
        {"role": "assistant", "content": words(chance, count // 4)},
        {"role": "user", "content": words(chance, count * 3 // 4)},
    ]


async def _user(port: int, path: str, workload: Workload, system: str, chance: random.Random) -> list[Reply]:
    key, limit = ("input", "max_output_tokens") if path == "/v1/responses" else ("messages", "max_tokens")
    messages: list[dict[str, str]] = []
    replies = []
    with Client(port) as client:
        for _ in range(workload.rounds):
            if messages and workload.turn_words:
                messages += _exchange(chance, workload.turn_words)
            else:
                messages = [{"role": "system", "content": system}] if system else []
                messages.append({"role": "user", "content": words(chance, workload.prompt_words)})
                for _ in range(workload.history_words // _OLD_EXCHANGE_WORDS):
                    messages += _exchange(chance, _OLD_EXCHANGE_WORDS)
            if workload.pause_s:
                await asyncio.sleep(chance.uniform(0, workload.pause_s))
            request = {key: messages, limit: workload.tokens, "ignore_eos": True, **workload.fields}
            replies.append(await client.stream(path, request))
    return replies


async def apply_load(
    port: int, path: str, workload: Workload, seed: str = "", first_user: int = 0
) -> list[list[Reply]]:
    """Each user's replies. Runs with different seeds share no prefix."""
    system = words(random.Random(seed), workload.system_words)
    users = range(first_user, first_user + workload.users)
    async with asyncio.timeout(TIMEOUT_S):
        return await asyncio.gather(*(_user(port, path, workload, system, random.Random(f"{seed} {u}")) for u in users))
