"""Settings of the interpreter for a replica."""

import gc

_YOUNG_OBJECTS = 20_000
"""With Python's 700, the objects of the running requests are searched for cycles hundreds of times a second."""


def tune_process() -> None:
    gc.set_threshold(_YOUNG_OBJECTS)
