"""The sweep as images, with the steep and the mild cliff side by side."""

from collections.abc import Callable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.cliff.figures import Figures
from benchmarks.cliff.points import BATON, FIT, SWEEP, Point
from benchmarks.cliff.targets import Measured

_COLOURS = {None: "#d1495b", 240: "#00629b", 540: "#5ab1d9"}
_CLIFFS = {False: "Steep cliff", True: "Mild cliff: prefill a fifth as dear"}
_SPEED = "Output tokens/s"
_ROWS: dict[str, Callable[[Figures], float]] = {
    _SPEED: lambda figures: figures.tokens_per_s,
    "Cache hits": lambda figures: figures.hits,
    "First token, median (s)": lambda figures: figures.first_token_s["p50"],
    "First token, p90 (s)": lambda figures: figures.first_token_s["p90"],
    "First token, p99 (s)": lambda figures: figures.first_token_s["p99"],
    "Turns of the median agent": lambda figures: figures.turns["median"],
}


def plot(measured: Measured, label: str, folder: Path) -> None:
    """`plot.png` has the throughput, and `details.png` the other figures."""
    _image(measured, [_SPEED], label, 3.6).savefig(folder / "plot.png", dpi=150)
    _image(measured, [row for row in _ROWS if row != _SPEED], label, 2.2).savefig(folder / "details.png", dpi=120)


def _image(measured: Measured, rows: list[str], label: str, row_height: float) -> Figure:
    cliffs = [False, True] if any(name.startswith("mild") for name in measured) else [False]
    figure = Figure(figsize=(10, 0.8 + row_height * len(rows)), layout="constrained")
    figure.suptitle(label, fontweight="bold")
    grid = figure.subplots(len(rows), len(cliffs), sharex=True, sharey="row", squeeze=False)
    for row, panels in zip(rows, grid, strict=True):
        for is_mild, axes in zip(cliffs, panels, strict=True):
            _panel(axes, measured, row, is_mild)
        panels[0].set_ylabel(row)
        if row.startswith("First token"):
            panels[0].set_yscale("log")
            panels[0].yaxis.set_major_formatter("{x:g}")
            panels[0].yaxis.set_minor_formatter("")
        else:
            panels[0].set_ylim(0, 1.08 * panels[0].get_ylim()[1])
    counts = {point: measured[point.name].agents for point in _swept() if point.name in measured}
    fit = next((agents for point, agents in counts.items() if point.agents == FIT), None)
    for is_mild, column in zip(cliffs, grid.T, strict=True):
        column[0].set_title(_CLIFFS[is_mild] if len(cliffs) > 1 else "")
        column[-1].set_xlabel("Coding agents on one replica")
        column[-1].set_xticks(ticks := sorted(set(counts.values())), map(str, ticks))
        column[-1].xaxis.set_minor_locator(NullLocator())
        if fit:
            _mark_capacity(list(column), fit)
    lines = {line.get_label(): line for axes in grid[0] for line in axes.get_legend_handles_labels()[0]}
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _swept() -> list[Point]:
    return [Point(setup, agents) for setup, counts in SWEEP.items() for agents in counts]


def _panel(axes: Axes, measured: Measured, row: str, is_mild: bool) -> None:
    axes.set_xscale("log")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="0.92")
    axes.tick_params(labelleft=True)
    for setup in SWEEP:
        found = [measured[point.name] for point in _swept() if point.setup == setup and point.name in measured]
        if found and setup.is_mild == is_mild:
            label = setup.title + (" (the default)" if setup.max_hold_s == BATON.max_hold_s else "")
            agents, values = [figures.agents for figures in found], list(map(_ROWS[row], found))
            style = {"color": _COLOURS[setup.max_hold_s], "zorder": 4 if setup.max_hold_s == BATON.max_hold_s else 3}
            axes.plot(agents, values, "o-", label=label, linewidth=2.2, markersize=5, **style)


def _mark_capacity(column: list[Axes], agents: int) -> None:
    for axes in column:
        axes.axvline(agents, color="0.6", linestyle=":", linewidth=1.2)
    place = {"xycoords": ("data", "axes fraction"), "xytext": (-5, 6), "textcoords": "offset points", "ha": "right"}
    column[0].annotate("the KV cache is full", (agents, 0), color="0.4", fontsize="small", **place)
