from types import SimpleNamespace

import pytest

from deployments.generate.engines.transformers import threads


@pytest.mark.parametrize(("fixed", "counts"), [(None, [4, 3, 1, 4]), (2, [2])])
def test_threads_give_way_to_other_processes_and_come_back(monkeypatch, fixed, counts):
    clock, chosen = SimpleNamespace(now=1.0, own=0.0, idle=0.0), []
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: clock.now, process_time=lambda: clock.own))
    monkeypatch.setattr(threads, "_cores", lambda: [0, 1, 2, 3])
    monkeypatch.setattr(threads.psutil, "cpu_times", lambda percpu: [SimpleNamespace(idle=clock.idle / 4)] * 8)
    monkeypatch.setattr(threads.torch, "set_num_threads", chosen.append)
    chooser = threads.Threads(fixed)
    for own, idle in ((0, 0), (3.8, 0), (3.2, 0), (0.3, 0), (1, 3)):
        clock.now, clock.own, clock.idle = clock.now + 1, clock.own + own, clock.idle + idle
        chooser.adjust()
    assert chosen == counts
