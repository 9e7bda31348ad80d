"""Cutting off Python code that runs for too long, such as a template. Jinja has no hook in its loops."""

import ctypes
import threading
import time
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

_CHECK_S = 0.25
_AGAIN_S = 2
"""Python drops an exception that is raised inside a finalizer, so one may not be enough."""


class _TimeIsUp(BaseException):
    """No `except Exception` catches it."""


def _raise_in(thread: int, error: type[BaseException]) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(error))


class TimeLimits:
    """One thread watches them all. It counts its own ticks, so a process that was paused is not blamed."""

    def __init__(self) -> None:
        self._left: dict[int, float] = {}
        self._late: set[int] = set()
        self._lock = threading.Lock()
        threading.Thread(target=self._watch, name="time-limits", daemon=True).start()

    def run(self, seconds: float, work: Callable[[], Result]) -> Result:
        thread = threading.get_ident()
        try:
            self._left[thread] = seconds
            try:
                return work()
            finally:
                with self._lock:
                    del self._left[thread]
                    if thread in self._late:
                        # One may still be pending. To withdraw it would leave Python 3.11 looking for it ever after,
                        # which slows all code and hangs a debugger. This takes its place, and is raised at once.
                        _raise_in(thread, _TimeIsUp)
        except _TimeIsUp:
            with self._lock:
                self._left.pop(thread, None)  # In case it met the clean-up above.
                self._late.discard(thread)
            raise TimeoutError from None

    def _watch(self) -> None:
        while True:
            time.sleep(_CHECK_S)
            with self._lock:
                for thread in list(self._left):
                    self._left[thread] -= _CHECK_S
                    if self._left[thread] < 0:
                        self._left[thread] = _AGAIN_S
                        self._late.add(thread)
                        _raise_in(thread, _TimeIsUp)
