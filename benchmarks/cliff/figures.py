"""What a point's records come to. All figures are unscaled, and leave out the warm-up."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.cliff.load import Method, Record


@dataclass(frozen=True)
class Figures:
    agents: int
    tokens_per_s: float
    """Of the agents' output. Unfinished turns count too."""
    late_tokens_per_s: float
    """The same in the second half, which is after the loss of a replica."""
    hits: float
    first_token_s: dict[str, float]
    """A wait that is still open at the end counts as long as it has lasted."""
    longest_hold_s: float
    turns: dict[str, float]
    """The fewest, the median and the most that an agent finished."""
    admitted_ratio: float
    """The least time that an agent was not held, as a share of the median agent's."""
    chat_p95_s: float | None
    failed: int
    """Requests of any kind, also during the warm-up."""
    errors: list[str]
    prompt_ratio: float
    """The prompts' tokens by the server's count, as a share of those in the traces."""
    cpu_busy: float
    """The share of the machine's CPU time that was used. Near 1, the figures measure the machine."""


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1]


def _first_token_at(record: Record, method: Method) -> float:
    return record.arrivals[0][0] if record.arrivals else record.ended_s or method.end_s


def _waits(records: list[Record], method: Method) -> list[float]:
    ends = ((record, _first_token_at(record, method)) for record in records if not record.error)
    return [at_s - record.sent_s for record, at_s in ends if at_s >= method.warm_up_s]


def _hold_ends_at(record: Record, method: Method) -> float:
    """Only a finished reply says how long it was held, so an open turn counts as held until its first token."""
    return _first_token_at(record, method) if record.ended_s is None else record.sent_s + record.held_s


def _tokens_per_s(records: list[Record], start_s: float, end_s: float) -> float:
    arrivals = (arrival for record in records for arrival in record.arrivals)
    return sum(tokens for at_s, tokens in arrivals if start_s <= at_s <= end_s) / (end_s - start_s)


def summarise(records: list[Record], agents: int, method: Method, can_hold: bool, cpu_busy: float) -> Figures:
    turns = [record for record in records if record.agent is not None]
    errors = [record.error for record in records if record.error]
    finished = [turn for turn in turns if not turn.error and (turn.ended_s or 0) > method.warm_up_s]
    if not finished:
        raise RuntimeError(f"No turn was finished after the warm-up. The first errors were: {errors[:3]}")
    admitted_s, longest_hold_s = [method.duration_s] * agents, 0.0
    for turn in turns if can_hold else ():
        if (until_s := _hold_ends_at(turn, method)) > method.warm_up_s:
            admitted_s[turn.agent] -= until_s - max(turn.sent_s, method.warm_up_s)
            longest_hold_s = max(longest_hold_s, until_s - turn.sent_s)
    counts = [sum(turn.agent == agent for turn in finished) for agent in range(agents)]
    waits, chat_waits = _waits(turns, method), _waits([each for each in records if each.agent is None], method)
    prompt_tokens, shares = (
        sum(turn.prompt_tokens for turn in finished),
        {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1},
    )
    return Figures(
        agents=agents,
        tokens_per_s=_tokens_per_s(turns, method.warm_up_s, method.end_s),
        late_tokens_per_s=_tokens_per_s(turns, method.middle_s, method.end_s),
        hits=sum(turn.cached_tokens for turn in finished) / prompt_tokens,
        first_token_s={name: percentile(waits, share) for name, share in shares.items()},
        longest_hold_s=longest_hold_s,
        turns={"min": min(counts), "median": statistics.median(counts), "max": max(counts)},
        admitted_ratio=min(admitted_s) / median_s if (median_s := statistics.median(admitted_s)) > 0 else 0,
        chat_p95_s=percentile(chat_waits, 0.95) if chat_waits else None,
        failed=len(errors),
        errors=list(dict.fromkeys(errors))[:5],
        prompt_ratio=prompt_tokens / sum(turn.wanted_tokens for turn in finished),
        cpu_busy=cpu_busy,
    )
