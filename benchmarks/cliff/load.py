"""Agents in a closed loop, and short chat requests in an open one. What they record is in unscaled units."""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from benchmarks.agent_traffic.traces import Turn
from benchmarks.client import Client
from benchmarks.cliff.history import History, Writer
from benchmarks.cliff.points import Point
from benchmarks.cliff.scale import Scale
from benchmarks.peers.model import NAME

_START_SPREAD_S, _LONGEST_PAUSE_S = 60, 10
_CHAT_EVERY_S, _CHAT_INPUT, _CHAT_OUTPUT = 20, (200, 2000), 100
_FIELDS = {"model": NAME, "stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}

Conversations = list[list[Turn]]


@dataclass(frozen=True)
class Method:
    scale: Scale
    seed: int
    warm_up_s: float
    duration_s: float

    @property
    def end_s(self) -> float:
        return self.warm_up_s + self.duration_s

    @property
    def middle_s(self) -> float:
        return self.warm_up_s + self.duration_s / 2


@dataclass
class Record:
    """One request. Its times count from the start of the point."""

    agent: int | None
    """None for a short chat request."""
    sent_s: float
    wanted_tokens: int = 0
    """The prompt's length in the trace."""
    arrivals: list[tuple[float, float]] = field(default_factory=list)
    """When output came, and how many tokens. Until the usage is known, a delta counts as one scaled token."""
    ended_s: float | None = None
    prompt_tokens: float = 0
    cached_tokens: float = 0
    held_s: float = 0
    error: str | None = None


def script(conversations: Conversations, seed: str, scale: Scale) -> Iterator[tuple[int, Turn, int]]:
    """An agent's endless turns, each with its conversation's number and its scaled output. No server changes them.

    The first conversation is joined at a random turn of all, so that the histories have their steady sizes at once.
    """
    chance = random.Random(seed)
    [turns] = chance.choices(conversations, list(map(len, conversations)))
    turns = turns[chance.randrange(len(turns)) :]
    for number in itertools.count():
        for turn in turns:
            yield number, turn, scale.output(turn.output, chance)
        turns = chance.choice(conversations)


class Load:
    def __init__(self, port: int, point: Point, method: Method, writer: Writer) -> None:
        self._port, self._point, self._method, self._writer = port, point, method, writer
        self._scale = method.scale
        self._fields = _FIELDS | ({"return_timings": True} if point.setup.is_baton else {})
        self.records: list[Record] = []
        self._started = 0.0

    async def apply(self, conversations: Conversations, agents: int) -> list[Record]:
        """Requests that are open at the end are cancelled, and their records have no `ended_s`."""
        self._started = time.monotonic()
        try:
            async with asyncio.timeout(self._method.end_s / self._scale.time), asyncio.TaskGroup() as tasks:
                for agent in range(agents):
                    tasks.create_task(self._agent(agent, conversations))
                if self._point.has_chats:
                    tasks.create_task(self._chats(tasks))
        except TimeoutError:
            pass
        return self.records

    async def _agent(self, agent: int, conversations: Conversations) -> None:
        seed, current = f"{self._method.seed} agent {agent}", None
        await self._sleep(random.Random(f"{seed} start").uniform(0, _START_SPREAD_S))
        with Client(self._port) as client:
            for number, turn, output in script(conversations, seed, self._scale):
                if number != current:
                    history, current = self._history(f"{seed} conversation {number}"), number
                await self._sleep(min(turn.pause_s, _LONGEST_PAUSE_S))
                await self._send(client, agent, history, turn, output)

    async def _chats(self, tasks: asyncio.TaskGroup) -> None:
        chance = random.Random(seed := f"{self._method.seed} chat")
        for number in itertools.count():
            await self._sleep(chance.expovariate(1 / _CHAT_EVERY_S))
            turn = Turn(chance.randint(*_CHAT_INPUT), 0, _CHAT_OUTPUT, 0)
            tasks.create_task(self._chat(f"{seed} {number}", turn, self._scale.output(turn.output, chance)))

    async def _chat(self, seed: str, turn: Turn, output: int) -> None:
        with Client(self._port) as client:
            await self._send(client, None, self._history(seed), turn, output)

    async def _send(self, client: Client, agent: int | None, history: History, turn: Turn, output: int) -> None:
        body = json.dumps(self._fields | {"messages": history.follow(turn), "max_tokens": output}).encode()
        self.records.append(record := Record(agent, self._now(), turn.input))
        tokens = self._scale.tokens
        try:
            reply = await client.send(
                "/v1/chat/completions", body, lambda deltas: record.arrivals.append((self._now(), deltas * tokens))
            )
            if reply.output_tokens != output:  # A server that did less than it was asked would look fast.
                raise RuntimeError(f"The reply has {reply.output_tokens} tokens instead of {output}.")
        except (RuntimeError, OSError, EOFError) as error:
            record.ended_s, record.error = self._now(), repr(error)
            client.__exit__()
            await self._sleep(_LONGEST_PAUSE_S)
            return
        record.ended_s, record.held_s = self._now(), reply.held_ms / 1000 * self._scale.time
        record.prompt_tokens, record.cached_tokens = reply.prompt_tokens * tokens, reply.cached_tokens * tokens
        # A delta may have several tokens, and on a real GPU a reply may have no visible text.
        arrivals = record.arrivals or [(record.ended_s, 1)]
        factor = output * tokens / sum(count for _, count in arrivals)
        record.arrivals = [(at_s, count * factor) for at_s, count in arrivals]

    def _history(self, seed: str) -> History:
        return History(self._writer, self._scale.tokens, seed, salt=self._point.name)

    def _now(self) -> float:
        return (time.monotonic() - self._started) * self._scale.time

    async def _sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds / self._scale.time)
