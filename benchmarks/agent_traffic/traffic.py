"""The requests of coding agents that share their instructions and tools."""

import json
import random
from dataclasses import dataclass
from functools import cache

from benchmarks.agent_traffic.apis import Api
from benchmarks.agent_traffic.history import History
from benchmarks.agent_traffic.text import Encode, Text
from benchmarks.agent_traffic.tools import tools
from benchmarks.client import Client, Reply

REPLY_TOKENS = 8
_INSTRUCTION_TOKENS = 3000
_TOLERANCE = 0.1


@dataclass(frozen=True)
class Request:
    path: str
    body: bytes
    prompt_tokens: int
    """An estimate."""
    reply_tokens: int

    async def send(self, client: Client) -> Reply:
        """A server that did less than it was asked would look cheap, so the reply's counts are checked."""
        reply = await client.send(self.path, self.body)
        if reply.output_tokens != self.reply_tokens or abs(reply.prompt_tokens / self.prompt_tokens - 1) > _TOLERANCE:
            expected = f"about {self.prompt_tokens} tokens in and {self.reply_tokens} out"
            raise ValueError(f"The figures assume {expected}, but {self.path} gave {reply}.")
        return reply


class Traffic:
    def __init__(self, encode: Encode) -> None:
        self._text = cache(lambda script: Text(script, encode))
        english = self._text("ASCII")
        self.tools = tools(english)
        self._instructions, tokens = english.prose(random.Random(0), _INSTRUCTION_TOKENS)
        # Kimi K2.5 declares tools in TypeScript, which is shorter than their JSON.
        self._fixed_tokens = tokens + int(0.87 * len(encode(json.dumps(self.tools))))

    def history(self, script: str, seed: str) -> History:
        """Histories with different seeds share only the instructions and the tools."""
        return History(self._text(script), self._instructions, self._fixed_tokens, seed)

    def request(self, api: Api, history: History, reply_tokens: int = REPLY_TOKENS) -> Request:
        return Request(api.path, api.body(history, self.tools, reply_tokens), history.tokens, reply_tokens)
