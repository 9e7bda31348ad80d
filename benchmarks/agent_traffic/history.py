"""A coding agent's history in no API's form, which grows and is edited as a trace says."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from benchmarks.agent_traffic.text import Text
from benchmarks.agent_traffic.tools import CALLED
from benchmarks.agent_traffic.traces import LARGEST_STEP, Step, Turn

_MESSAGE_TOKENS, _CALL_TOKENS = 5, 26
"""About what a template puts around a message, and around a call and its result."""
_TASK_TOKENS = 200
_PARALLEL_SHARE = 0.15


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: dict[str, str]
    result: str


@dataclass(frozen=True)
class Exchange:
    """A turn of the assistant and what follows it: the results of its calls or, if it made none, a user's message."""

    reasoning: str
    text: str
    calls: list[Call]
    user: str
    tokens: int
    """Without the reasoning."""
    reasoning_tokens: int
    encoded: dict[str, bytes] = field(default_factory=dict, init=False, compare=False)
    """Its JSON for each API, so that a turn encodes only what is new."""


class History:
    """It begins with `instructions`, which are the same for all agents and have `fixed_tokens` with the tools."""

    def __init__(self, text: Text, instructions: str, fixed_tokens: int, seed: str) -> None:
        self._text, self._chance = text, random.Random(seed)
        self._instructions, self._fixed_tokens = instructions, fixed_tokens
        self._last: Turn | None = None
        self.exchanges: list[Exchange] = []
        self.task, self._task_tokens = text.prose(self._chance, _TASK_TOKENS)
        self._write_system()

    def _write_system(self) -> None:
        """An agent ends its system prompt with facts about its own project."""
        own, tokens = self._text.prose(self._chance, 100)
        self.system = self._instructions + own
        self._head_tokens = self._fixed_tokens + tokens + self._task_tokens

    @property
    def tokens(self) -> int:
        """About the prompt's length, in a template that keeps only the reasoning since the user's last message."""
        total, has_reasoning = self._head_tokens, True
        for exchange in reversed(self.exchanges):
            has_reasoning = has_reasoning and not exchange.user
            total += exchange.tokens + exchange.reasoning_tokens * has_reasoning
        return total

    def add(self, step: Step) -> None:
        chance, text = self._chance, self._text
        output = min(step.output, step.tokens * 3 // 4)
        reasoning, reasoning_tokens = text.prose(chance, output * 2 // 5)
        said, tokens = text.prose(chance, output // 2 if step.is_users else output // 10)
        tokens += _MESSAGE_TOKENS
        calls, user = [], ""
        if step.is_users:
            user, count = text.prose(chance, step.tokens - tokens - reasoning_tokens)
            tokens += count + _MESSAGE_TOKENS
        else:
            for left in range(2 if chance.random() < _PARALLEL_SHARE else 1, 0, -1):
                call, count = self._call((step.tokens - tokens - reasoning_tokens) // left, output // 3 // left)
                calls.append(call)
                tokens += count
        self.exchanges.append(Exchange(reasoning.strip(), said.strip(), calls, user, tokens, reasoning_tokens))

    def _call(self, tokens: int, argument_tokens: int) -> tuple[Call, int]:
        chance, text = self._chance, self._text
        name, parameter = chance.choice(list(CALLED.items()))
        arguments = {parameter: text.file(chance, argument_tokens)[0]}
        used = _CALL_TOKENS + len(text.encode(json.dumps(arguments, ensure_ascii=False)))
        result, count = text.file(chance, tokens - used)
        return Call(f"call_{chance.getrandbits(96):024x}", name, arguments, text.result_mark + result), used + count

    def grow_to(self, tokens: int, steps: Iterator[Step]) -> None:
        while (missing := tokens - self.tokens) > 0:
            step = next(steps)
            self.add(step._replace(tokens=min(step.tokens, missing)))

    def edit(self, place: int) -> None:
        """Changes one exchange, as an agent does that annotates an old result, and leaves those after it."""
        old, (note, tokens) = self.exchanges[place], self._text.prose(self._chance, 1)
        calls = [replace(call, result=note + call.result) for call in old.calls[:1]] + old.calls[1:]
        self.exchanges[place] = replace(old, calls=calls, user=old.user and note + old.user, tokens=old.tokens + tokens)

    def follow(self, turn: Turn) -> None:
        """Becomes the history of a trace's next turn."""
        last, self._last = self._last, turn
        if last and turn.edits(last):
            self._depart(turn.shared, is_compacted=turn.input < last.input)
        output = last.output if last else turn.output
        while turn.input - self.tokens > LARGEST_STEP:
            self.add(Step(LARGEST_STEP // 2, output))
        self.add(Step(max(turn.input - self.tokens, 0), output, turn.is_users))

    def _depart(self, shared: int, is_compacted: bool) -> None:
        """Makes the history differ from the last one after about `shared` tokens."""
        place, tokens = 0, self._head_tokens
        if shared < tokens:
            self._write_system()
        while place < len(self.exchanges) and (tokens := tokens + self.exchanges[place].tokens) <= shared:
            place += 1
        if is_compacted:
            del self.exchanges[place:]
        elif self.exchanges:
            self.edit(min(place, len(self.exchanges) - 1))
