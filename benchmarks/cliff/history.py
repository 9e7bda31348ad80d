"""A Chat history of real text that has the sizes of a recorded conversation."""

import random
from typing import NamedTuple

from tokenizers import Tokenizer

from benchmarks.agent_traffic.text import Text
from benchmarks.agent_traffic.traces import Turn


class _Counted(NamedTuple):
    role: str
    content: str
    tokens: int
    """With the template's tokens around it."""


class Writer:
    """Writes text of an exact length. A scaled turn often adds less than one line."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._text = Text("ASCII", lambda text: tokenizer.encode(text).ids)
        self.opening = {role: self._count(f"<|im_start|>{role}\n") for role in ("user", "assistant")}
        self.closing = self._count("<|im_end|>\n")

    def message(self, role: str, tokens: int, chance: random.Random, start: str = "") -> _Counted:
        """The model writes prose, and its tools return code."""
        text, _ = (self._text.prose if role == "assistant" else self._text.file)(chance, round(tokens * 1.1))
        return self.cut(role, start + text.lstrip(), tokens)

    def cut(self, role: str, content: str, tokens: int) -> _Counted:
        frame = self.opening[role] + self.closing
        kept = self._tokenizer.encode(content).offsets[: max(1, tokens - frame)]
        return _Counted(role, content[: kept[-1][1]], len(kept) + frame)

    def _count(self, text: str) -> int:
        return len(self._tokenizer.encode(text))


class History:
    """As in the traces, a turn shares at most the last prompt with the cache, and not the reply to it."""

    def __init__(self, writer: Writer, divisor: float, seed: str, salt: str = "") -> None:
        self._writer, self._divisor, self._chance = writer, divisor, random.Random(seed)
        # The name comes first, so that no two conversations share a block, even on a server that has seen the seed.
        self._name = f"{random.Random(f'{salt} {seed}').getrandbits(40):010x}\n"
        self._messages: list[_Counted] = []
        self._last: Turn | None = None

    def follow(self, turn: Turn) -> list[dict[str, str]]:
        """The messages of the next turn."""
        if self._last and turn.edits(self._last):
            self._keep(round(turn.shared / self._divisor))
        missing = round(turn.input / self._divisor) - self._writer.opening["assistant"] - self._tokens
        if self._last and self._messages and self._messages[-1].role == "user":
            missing -= self._add("assistant", min(round(self._last.output / self._divisor), missing // 2))
        self._add("user", missing)
        self._last = turn
        return [{"role": message.role, "content": message.content} for message in self._messages]

    @property
    def _tokens(self) -> int:
        return sum(message.tokens for message in self._messages)

    def _add(self, role: str, tokens: int) -> int:
        self._messages.append(self._writer.message(role, tokens, self._chance, "" if self._messages else self._name))
        return self._messages[-1].tokens

    def _keep(self, tokens: int) -> None:
        while self._tokens > tokens:
            role, content, _ = self._messages.pop()
            if (room := tokens - self._tokens) > self._writer.opening[role] + self._writer.closing:
                self._messages.append(self._writer.cut(role, content, room))
