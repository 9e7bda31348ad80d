"""What a run needs from the API whose response it generates."""

from collections.abc import Callable
from typing import Protocol

from deployments.contracts.errors import BatonError
from deployments.contracts.events import Batch, Ending, Usage
from serve_app.events import EncodedEvent, Fields
from serve_app.runs.plan import Plan
from serve_app.store.records import Item
from serve_app.tools.loop import LoopCall, ToolLoop
from serve_app.tools.records import Listing, ToolResult


class RunWriter(Protocol):
    """Builds a response and its events from a run's steps.

    The same plan and steps must give the same response, because a take-over rebuilds the writer by replaying them.
    """

    has_events: bool
    """While this is false, the writer builds the response and yields no events."""
    last_sequence: int
    """The sequence number of the latest event."""
    status: str
    ending: Ending | None

    def take(self) -> list[EncodedEvent]:
        """Returns the events since the last call."""

    def open(self) -> None: ...

    def begin(self) -> None:
        """The run has left the queue. It may be called more than once."""

    def keep_alive(self) -> None: ...

    def write(self, batch: Batch) -> None: ...

    def add_listing(self, listing: Listing) -> None: ...

    def start_calls(self, calls: list[LoopCall]) -> None: ...

    def add_result(self, result: ToolResult) -> None: ...

    def end(self, ending: Ending) -> None: ...

    def end_without_reply(self, usage: Usage) -> None:
        """Ends a response whose request wanted no reply. Such a run is never in the background."""

    def usages(self) -> list[Usage]:
        """Of each round so far, also of one that has not ended."""

    def final(self, error: BatonError | None = None) -> Fields:
        """Returns the response object as it would be if it ended now."""

    def close(self, response: Fields, error: BatonError | None = None) -> None:
        """Writes the terminal events for a response from `final`."""

    def history_items(self, response: Fields) -> list[Item]:
        """Returns the output of a response from `final`, as later turns read it."""


WriterFactory = Callable[[Plan, ToolLoop | None], RunWriter]
