"""Coding agents whose long histories grow turn by turn. Each knows how many tokens its next prompt must have."""

import json
import random
from itertools import cycle

from benchmarks.agent_traffic.apis import CHAT, GO_ON, MESSAGES, STORED
from benchmarks.agent_traffic.text import SCRIPTS
from benchmarks.agent_traffic.traces import Step
from benchmarks.agent_traffic.traffic import Traffic
from tests.chaos.traffic import SCHEMA, stream, waves
from tests.support.models import load
from tests.support.scripted import call

WAYS = {"chat": CHAT, "messages": MESSAGES, "responses": STORED, "previous_response_id": STORED}
_NOTE = {"name": "note", "description": "Write it down.", "parameters": SCHEMA}
_GROWTH = 5000
_MAX_TOKENS = 5000


def _answer(verses):
    """Shorter than the other replies, so that an agent takes many turns."""
    return waves(verses // 4)


def agents_script(verses):
    return [
        {"when": "(agent's prose)", "output": _answer(verses)},
        {"when": "(agent's call)", "output": call("note", log=_answer(verses))},
    ]


def _tokens(role, text):
    """Of one message, as `tests.support.scripted.TEMPLATE` writes it. Nothing that Preprocess does is used for this."""
    return len(load().tokenizer.encode(f"<|im_start|>{role}\n{text}<|im_end|>\n"))


def _exchange_tokens(exchange, api):
    """On Chat, a result has a name only if the client gives it one."""
    calls = [json.dumps({"name": one.name, "arguments": one.arguments}, ensure_ascii=False) for one in exchange.calls]
    said = f"<think>{exchange.reasoning}</think>{exchange.text}" + "".join(f"<tool_call>{c}</tool_call>" for c in calls)
    results = sum(_tokens("tool" if api is CHAT else f"tool {one.name}", one.result) for one in exchange.calls)
    return _tokens("assistant", said) + (results or _tokens("user", exchange.user))


class Agent:
    def __init__(self, traffic, way, script, tokens, verses, number):
        self._key, self._api, self._is_chained = (way, script), WAYS[way], way == "previous_response_id"
        self._chance, self._tools, self._start = random.Random(number), [*traffic.tools, _NOTE], tokens
        self._history = traffic.history(script, str(number))
        self._history.task += "(agent's prose)" if self._is_chained or number % 3 == 2 else "(agent's call)"
        self._first_body = self._api.body(self._history, self._tools, _MAX_TOKENS)
        self._answer, self.pause_s = _answer(verses), verses / 40
        self._counts = []
        """The tokens of each exchange."""
        self._previous_id, self._chained_tokens = None, 0
        self._head_tokens = self._history.tokens  # An estimate, until `begin`.
        while self._head_tokens + sum(self._counts) < tokens:
            self._add()

    async def begin(self, http):
        """An undisturbed turn with no history shows the reply, and the tokens of the system prompt and the tools."""
        calm = await stream(http, self._api.path, self._first_body)
        assert calm.status == 200, calm
        assert self._answer in calm.text, calm
        *self._reply, self._head_tokens = calm.reply
        self._start = max(self._start, self._head_tokens)

    def _add(self):
        self._history.add(Step(self._chance.randint(200, 1200), 200, is_users=self._chance.random() < 0.1))
        self._counts.append(_exchange_tokens(self._history.exchanges[-1], self._api))

    def _shorten(self):
        """Back to the size at the start: as a fork of the history, with an edit in it, or without its oldest part."""
        exchanges, way = self._history.exchanges, self._chance.choice(("fork", "fork", "edit", "trim"))
        while self._head_tokens + sum(self._counts) > self._start:
            place = 0 if way == "trim" else -1
            del exchanges[place], self._counts[place]
        if way == "edit" and exchanges:
            self._history.edit(place := self._chance.randrange(len(exchanges)))
            self._counts[place] = _exchange_tokens(exchanges[place], self._api)
        self._previous_id = None

    async def take_turn(self, http, outcome):
        if self._head_tokens + sum(self._counts) > self._start + _GROWTH:
            self._shorten()
        self._add()
        if self._previous_id:
            body = self._api.next_body(self._history, self._tools, _MAX_TOKENS, self._previous_id)
            self._chained_tokens += _tokens("assistant", self._answer) + _tokens("user", GO_ON)
        else:
            body, self._chained_tokens = self._api.body(self._history, self._tools, _MAX_TOKENS), 0
        expected = (*self._reply, self._head_tokens + sum(self._counts) + self._chained_tokens)
        heard = await stream(http, self._api.path, body)
        outcome.agents_replies += 1
        is_right = outcome.judge(self._key, heard, expected)
        self._previous_id = heard.id if self._is_chained and is_right else None


def make_agents(count, tokens, verses):
    """Sixteen have each script on each API."""
    traffic, scripts = Traffic(load().tokenizer.encode), list(SCRIPTS)
    return [
        Agent(traffic, way, scripts[(number + number // len(WAYS)) % len(scripts)], tokens, verses, number)
        for number, way in zip(range(count), cycle(WAYS))
    ]
