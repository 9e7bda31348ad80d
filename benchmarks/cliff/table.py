"""The sweep and the targets, in Markdown."""

import math

from benchmarks.cliff.figures import Figures
from benchmarks.cliff.points import POINTS, Point
from benchmarks.cliff.targets import TARGETS, Measured, Target

_SWEEP_HEAD = [
    "Cliff",
    "Server",
    "Agents",
    "Output tokens/s",
    "Cache hits",
    "First token p50, s",
    "p90",
    "p99",
    "Longest",
    "Longest hold, s",
    "Turns per agent",
    "Least admitted ÷ median",
    "Chat p95, s",
    "Failed",
    "CPU busy",
]
_VERDICTS = {True: "met", False: "**missed**", None: "not measured"}


def _markdown(head: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows))


def _seconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds:,.{2 if seconds < 1 else 1 if seconds < 100 else 0}f}"


def _point(point: Point, figures: Figures) -> list[str]:
    late = f" ({figures.late_tokens_per_s:,.0f} in the second half)" if point.setup.replicas > 1 else ""
    return [
        "mild" if point.setup.is_mild else "steep",
        point.setup.title + (", one killed" if point.loses_replica else ""),
        str(figures.agents),
        f"{figures.tokens_per_s:,.0f}{late}",
        f"{figures.hits:.2f}",
        *map(_seconds, figures.first_token_s.values()),
        _seconds(figures.longest_hold_s) if point.setup.max_hold_s else "",
        "{median:.0f} ({min}–{max})".format(**figures.turns),
        f"{figures.admitted_ratio:.2f}" if point.setup.max_hold_s else "",
        _seconds(figures.chat_p95_s),
        str(figures.failed),
        f"{figures.cpu_busy:.0%}",
    ]


def _target(target: Target, measured: Measured) -> list[str]:
    bounds = {"at least": target.at_least, "at most": target.at_most}
    wanted = " and ".join(f"{words} {bound}" for words, bound in bounds.items() if math.isfinite(bound))
    value = target.value(measured)
    return [target.title, "" if value is None else f"{value:.3g}", wanted, _VERDICTS[target.is_met(measured)]]


def table(measured: Measured) -> str:
    points = sorted(
        (point for point in POINTS if point.name in measured),
        key=lambda p: (p.setup.replicas, p.setup.is_mild, p.setup.is_baton, p.setup.max_hold_s, p.agents),
    )
    sweep = _markdown(_SWEEP_HEAD, [_point(point, measured[point.name]) for point in points])
    targets = _markdown(["Figure", "Measured", "Target", "Verdict"], [_target(each, measured) for each in TARGETS])
    return f"{sweep}\n{targets}"
