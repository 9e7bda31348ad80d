"""The conversations to plan for. They hold sizes and times, and no text."""

import random
from itertools import pairwise
from typing import NamedTuple

_RANKS = (0, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99, 1)
# These quantiles are those of 235 anonymised Claude Code traces by WEKA, in callanjfox/kv-cache-tester (Apache-2.0).
_TURNS = (10, 18, 33, 67, 104, 151, 180, 280, 330)
_FIRST_PROMPT = (9000, 13_900, 17_300, 19_000, 21_300, 28_400, 40_500, 53_800, 56_700)
_EARLY_GROWTH = (53, 183, 305, 602, 1730, 5040, 9200, 30100, 83600)
_LATER_GROWTH = (14, 183, 312, 626, 1420, 3050, 5020, 11900, 18700)
_EARLY = 60_000
"""An agent reads more in each turn while its history is shorter than this."""
_OUTPUT = (40, 107, 140, 213, 396, 798, 1335, 3630, 7000)
_PAUSE_S = (0, 4, 5, 9, 33, 165, 413, 3000, 13_500)
_COMPACTED = (11_000, 21_200, 25_400, 31_100, 40_500, 58_200, 66_700, 74_100, 74_100)
_COMPACTS_AT = 155_000
_REWRITES = 0.014
"""The share of turns that change the history near its beginning, without compacting it."""
_SYSTEM_PROMPT = 15_000
_CONVERSATIONS = 400


class Exchange(NamedTuple):
    prompt: int
    shared: int
    """The tokens that repeat the prompt before."""
    output: int
    pause_s: float
    """From the end of the reply before."""


Trace = list[Exchange]


def coding_agents() -> list[Trace]:
    """Made-up conversations with the shape of a real coding agent's. They are the same on every call."""
    chance = random.Random(0)

    def draw(quantiles: tuple[int, ...]) -> int:
        [between] = chance.choices(list(pairwise(quantiles)), cum_weights=_RANKS[1:])
        return chance.randint(*between)

    def conversation() -> Trace:
        trace, prompt, shared = [], draw(_FIRST_PROMPT), 0
        for _ in range(draw(_TURNS)):
            trace.append(Exchange(prompt, shared, draw(_OUTPUT), draw(_PAUSE_S)))
            shared, prompt = prompt, prompt + draw(_EARLY_GROWTH if prompt < _EARLY else _LATER_GROWTH)
            if prompt > _COMPACTS_AT or chance.random() < _REWRITES:
                prompt = draw(_COMPACTED) if prompt > _COMPACTS_AT else prompt
                shared = min(_SYSTEM_PROMPT, shared, prompt)
        return trace

    return [conversation() for _ in range(_CONVERSATIONS)]


def with_pauses_up_to(seconds: float, traces: list[Trace]) -> list[Trace]:
    return [[exchange._replace(pause_s=min(exchange.pause_s, seconds)) for exchange in trace] for trace in traces]
