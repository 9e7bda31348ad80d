"""A time limit for synchronous work whose duration a client's input decides, such as rendering a template.

The limit is cooperative. The work calls `check_deadline` at points where it holds no lock and has no update half done,
so a timeout cannot corrupt anything that other requests share. Work that finishes late without reaching another check
keeps its result.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(slots=True)
class _Deadline:
    wall: float
    cpu: float


_current: ContextVar[_Deadline | None] = ContextVar("deadline", default=None)


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Make `check_deadline` raise `TimeoutError` inside this block once `seconds` have passed.

    The process must also have used that much CPU time, so that a request is not blamed for a process that was paused.
    """
    token = _current.set(_Deadline(time.monotonic() + seconds, time.process_time() + seconds))
    try:
        yield
    finally:
        _current.reset(token)


def check_deadline() -> None:
    """Raise `TimeoutError` if the enclosing `deadline` has passed. Outside of one, do nothing."""
    if (limit := _current.get()) is not None and time.monotonic() > limit.wall:
        # Reading the CPU clock is a system call, so it is read only when the wall clock has run out.
        if (left := limit.cpu - time.process_time()) <= 0:
            raise TimeoutError
        limit.wall = time.monotonic() + left


def check_time_for(seconds: float) -> None:
    """Raise `TimeoutError` unless there is time for a step that cannot be interrupted, and that may take this long."""
    if (limit := _current.get()) is not None and time.process_time() + seconds > limit.cpu:
        raise TimeoutError
