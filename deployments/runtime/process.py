"""Tuning a replica's garbage collector and logging, which otherwise take much of its CPU."""

import gc
import logging
import sys
from typing import Any

_YOUNG_OBJECTS = 20_000
"""The collector's first threshold. At Python's default of 700, it would run hundreds of times a second."""
_SWITCH_S = 0.001
"""While a thread works on a large request, the event loop waits this long after each of its system calls."""
_ACCESS = "serve_access_log"


def tune_process() -> None:
    """Call it once the replica has started."""
    gc.collect()
    gc.freeze()  # Otherwise each full collection walks all of Ray's, torch's and vLLM's objects while streams wait.
    gc.set_threshold(_YOUNG_OBJECTS)
    sys.setswitchinterval(_SWITCH_S)
    skip_dropped_access_records(logging.getLogger("ray.serve"))


def skip_dropped_access_records(logger: logging.Logger) -> None:
    """Serve makes a record for every call, even when the access log is off and each handler will drop it."""
    probe = logging.makeLogRecord({_ACCESS: True, "skip_context_filter": True})

    def info(message: object, *arguments: object, stacklevel: int = 1, **options: Any) -> None:
        if _ACCESS not in (options.get("extra") or ()) or any(handler.filter(probe) for handler in logger.handlers):
            logging.Logger.info(logger, message, *arguments, stacklevel=stacklevel + 1, **options)

    logger.info = info  # type: ignore[assignment, method-assign]
