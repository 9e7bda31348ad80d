"""Gives torch as many threads as other processes leave cores.

Its threads meet after every operation, so one that has to share a core holds all the others up: on two cores with one
taken, two threads decode at a third of the speed of one.
"""

import os
import time

import psutil
import torch

_MOST = 16
_SAMPLE_S = 0.1
_TAKEN_ABOVE = 0.4
"""A core counts as taken when others use more of it than this."""


def _cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def _quota() -> int:
    """The node's cores, within its container's quota. Ray's default of one thread a replica is too few for a model."""
    import ray

    if not ray.is_initialized():
        return _MOST
    node = next(n for n in ray.nodes() if n["NodeID"] == ray.get_runtime_context().get_node_id())
    return min(_MOST, int(node["Resources"].get("CPU", _MOST)))


class Threads:
    def __init__(self, fixed: int | None) -> None:
        self._fixed = fixed
        self._cores = _cores()
        self._most = fixed or max(1, min(len(self._cores), _quota()))
        self._count = 0
        self._sampled_at, self._left_s = 0.0, 0.0

    def adjust(self) -> None:
        """Call it before each pass, in the thread that runs the model."""
        count = self._count or self._most
        if not self._fixed and (elapsed := (now := time.monotonic()) - self._sampled_at) >= _SAMPLE_S:
            left_s = self._seconds_left()
            if self._count:
                count = max(1, min(self._most, int((left_s - self._left_s) / elapsed + _TAKEN_ABOVE)))
            self._sampled_at, self._left_s = now, left_s
        if count != self._count:
            torch.set_num_threads(count)
            self._count = count

    def _seconds_left(self) -> float:
        """The cores' time so far that was idle, or this process's own."""
        cores = [times for number, times in enumerate(psutil.cpu_times(percpu=True)) if number in self._cores]
        return time.process_time() + sum(times.idle + getattr(times, "iowait", 0) for times in cores)
