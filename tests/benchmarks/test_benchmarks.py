"""The parts of the GPU benchmark that decide what it reports."""

import pytest

from benchmarks.peers import report, work
from benchmarks.peers.servers import BATON, PYTHON, RUST, flags

SHORT, CACHED = "One user, short prompt", "Cached long history"


@pytest.mark.parametrize(
    ("row", "ours", "python", "rust", "is_met"),
    [
        (work.LONG, [98, 50, 99], [98, 98, 98], [100, 100, 100], True),
        (work.LONG, [96, 96, 200], [60, 60, 60], [100, 100, 100], False),
        (work.LONG, [99, 99, 99], [100, 100, 100], [100, 100, 100], False),
        (SHORT, [15, 25, 35], [10, 20, 30], [1, 1, 1], True),
        (SHORT, [16, 26, 36], [10, 20, 30], [99, 99, 99], False),
        (CACHED, [50, 50, 50], [100, 100, 100], [50, 50, 50], True),
        (CACHED, [50, 50, 50], [100, 100, 100], [49, 49, 49], False),
        (CACHED, [51, 51, 51], [100, 100, 100], [999, 999, 999], False),
    ],
)
def test_a_target_is_judged_by_the_median_of_neighbouring_runs(row, ours, python, rust, is_met):
    figures = {row: {BATON: ours, PYTHON: python, RUST: rust}}
    text, verdict = report.table(figures, has_targets=True)
    assert verdict == is_met == ("missed" not in text)
    assert "target" not in report.table(figures, has_targets=False)[0]


def test_engine_arguments_become_the_peers_flags():
    arguments = {"max_num_seqs": 8, "enforce_eager": True, "async_scheduling": False, "dtype": "auto", "c": {"mode": 0}}
    expected = ["--max-num-seqs", "8", "--enforce-eager", "--no-async-scheduling", "--dtype", "auto", "--c"]
    assert flags(arguments) == [*expected, '{"mode": 0}']
