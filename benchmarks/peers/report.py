"""The table and the plot."""

import statistics
from pathlib import Path

from benchmarks.figures import spread
from benchmarks.peers.servers import BATON
from benchmarks.peers.work import ROWS, UNITS, Target

Figures = dict[str, dict[str, list[float]]]
"""By row and by server, one for each repeat."""


def _verdict(ours: list[float], theirs: list[float], target: Target | None) -> tuple[str, bool]:
    """Each of Baton's runs is set against the peer's run next to it."""
    pairs = list(zip(ours, theirs, strict=True))
    ratios, differences = [a / b for a, b in pairs], [a - b for a, b in pairs]
    if target is None:
        return spread(ratios, 2), True
    is_met = target.min_ratio <= statistics.median(ratios) <= target.max_ratio
    is_met &= statistics.median(differences) <= target.max_difference
    if target.max_difference < float("inf"):
        text = f"{spread(differences)} ms later; target at most {target.max_difference}"
    else:
        wanted = f"at least {target.min_ratio}" if target.min_ratio else f"at most {target.max_ratio}"
        text = f"{spread(ratios, 2)}; target {wanted}"
    return f"{text}: {'met' if is_met else 'missed'}", is_met


def table(figures: Figures, has_targets: bool) -> tuple[str, bool]:
    """In Markdown, and whether every target was met."""
    servers = list(next(iter(figures.values())))
    peers = [server for server in servers if server != BATON and BATON in servers]
    head = ["Work", *servers, *(f"Baton ÷ {peer}" for peer in peers)]
    lines, are_met = [head, ["---"] * len(head)], []
    for name, runs in figures.items():
        targets = ROWS[name].targets if has_targets and name in ROWS else {}
        verdicts = [_verdict(runs[BATON], runs[peer], targets.get(peer)) for peer in peers]
        are_met += [is_met for _, is_met in verdicts]
        lines.append([f"{name}: {UNITS[name]}", *map(spread, runs.values()), *(text for text, _ in verdicts)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines), all(are_met)


def plot(figures: Figures, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1 + 1.3 * len(figures)), layout="constrained")
    figure.suptitle(f"{title}\nBars are medians, and lines the range.", fontsize="medium")
    for axes, (name, runs) in zip(figure.subplots(len(figures), squeeze=False)[:, 0], figures.items(), strict=True):
        for server, values in runs.items():
            median = statistics.median(values)
            reach = [[median - min(values)], [max(values) - median]]
            axes.barh(server, median, xerr=reach, capsize=3, color="tab:blue" if server == BATON else "darkgray")
        better = "lower" if UNITS[name].startswith("ms") else "higher"
        axes.set_title(f"{name.replace('`', '')}: {UNITS[name]}, {better} is better", loc="left", fontsize="medium")
        axes.invert_yaxis()
    figure.savefig(path, dpi=120)
