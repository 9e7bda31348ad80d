"""A tool loop's plan and steps. All of it may be stored, so no credential is here."""

from typing import Any, Literal

from msgspec import Struct, field

from deployments.contracts.request import Request
from serve_app.settings.tools import BuiltIn


class ClientTool(Struct):
    """A tool that the client runs, under the name that the client gave it."""

    kind: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class ListedTool(Struct):
    """A tool as its server lists it."""

    name: str
    input_schema: dict[str, Any] = field(default_factory=dict)
    description: str | None = None
    annotations: dict[str, Any] | None = None


class Filter(Struct):
    """An empty one matches every tool."""

    names: list[str] | None = None
    read_only: bool | None = None

    def matches(self, tool: ListedTool) -> bool:
        is_read_only = (tool.annotations or {}).get("readOnlyHint") is True
        return (self.names is None or tool.name in self.names) and self.read_only in (None, is_read_only)


class ToolSource(Struct, kw_only=True):
    """A server as one request uses it."""

    kind: Literal["mcp"] | BuiltIn
    label: str
    param: str
    """The request field that declared it."""
    server: str | None = None
    """The operator's label, or else a URL that the allow-list spells out. None if only the request knew the way."""
    description: str = ""
    allowed: Filter = field(default_factory=Filter)
    always: Filter | None = None
    never: Filter | None = None
    """Approval is needed unless this matches and `always` does not."""
    meta: dict[str, Any] = field(default_factory=dict)
    """Sent with each call."""
    tools: list[ListedTool] | None = None
    """None while the server has yet to be asked."""

    def needs_approval(self, tool: ListedTool) -> bool:
        is_waived = self.never is not None and self.never.matches(tool)
        return self.kind == "mcp" and (not is_waived or (self.always is not None and self.always.matches(tool)))


class ToolSelector(Struct):
    """A part of `tool_choice`: one tool of a source, or all."""

    label: str
    name: str | None = None


class ApprovedCall(Struct):
    """A call from an earlier response. The tool message with its id waits for the result."""

    id: str
    label: str
    name: str
    arguments: str


class LoopLimits(Struct):
    rounds: int
    calls: int | None
    characters: int


class LoopPlan(Struct):
    request: Request
    """With the client's own tools only."""
    sources: list[ToolSource]
    picks: list[ToolSelector]
    approved: list[ApprovedCall]
    limits: LoopLimits


class Failure(Struct, array_like=True):
    kind: Literal["tool", "protocol", "http"]
    code: int = 0


class Listing(Struct, array_like=True, tag=2):
    label: str
    tools: list[ListedTool]
    error: str | None = None
    allowed: Filter = field(default_factory=Filter)


class CallsStarted(Struct, array_like=True, tag=3):
    """The round's calls are about to be sent. Once this is stored, none of them is ever sent again."""


class ToolResult(Struct, array_like=True, tag=4):
    call: int
    """Its place among the round's calls."""
    text: str
    failure: Failure | None = None


class WindowFull(Struct, array_like=True, tag=5):
    """The next round's prompt does not fit."""


LoopStep = Listing | CallsStarted | ToolResult | WindowFull
