"""The conversations to plan for. They hold sizes and times, and no text."""

from typing import NamedTuple


class Exchange(NamedTuple):
    prompt: int
    shared: int
    """The tokens that repeat the prompt before."""
    output: int
    pause_s: float
    """From the end of the reply before."""


Trace = list[Exchange]
