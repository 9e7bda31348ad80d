"""Collects a reply's events into whole texts and calls, for the commands that print a parsed reply."""

from collections.abc import Iterable

from msgspec import Struct, field

from deployments.contracts.events import Ending, Event, PartDelta, PartStart
from deployments.contracts.request import ToolCall


class Parsed(Struct):
    reasoning: str | None = None
    content: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: Ending = "stop"


def gather(events: Iterable[Event], ending: Ending) -> Parsed:
    parts: list[tuple[PartStart, list[str]]] = []
    for event in events:
        if isinstance(event, PartStart):
            parts.append((event, []))
        elif isinstance(event, PartDelta):
            parts[-1][1].append(event.text)

    def text(kind: str) -> str | None:
        return "".join(piece for start, pieces in parts if start.kind == kind for piece in pieces) or None

    calls = [
        ToolCall(start.call_id, start.name, "".join(pieces)) for start, pieces in parts if start.kind == "tool_call"
    ]
    return Parsed(text("reasoning"), text("text"), calls, ending)
