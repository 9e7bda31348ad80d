"""The size of an engine's prefix cache, and what the conversations on a replica ask of it."""

from msgspec import Struct


class Capacity(Struct, frozen=True):
    """The prefix cache of one engine, or of one of its data-parallel ranks."""

    tokens: int
    batch_tokens: int
    """The most tokens that one step prefills."""
    host_tokens: int = 0
    """The size of the second tier in host memory. It also has copies of the first tier's blocks."""


class Demand(Struct, frozen=True):
    """A Generate replica publishes this for routing, autoscaling and the metrics. All is 0 if nothing is scheduled."""

    resident: int = 0
    held: int = 0
    working_set: int = 0
    """The tokens of the resident and the held conversations. A prefix that several share counts once."""
    capacity: int = 0
    """The tokens that resident conversations may take."""
