"""The plan and the steps of a tool loop.

These records are stored in a background run's journal, so they hold no credential, and their field names, tags and
order are part of the store's format. Only `LoopPlan` has a separate stored form, in `runs/format_1.py`.
"""

from typing import Any, Literal

from msgspec import Struct, field

from deployments.contracts.request import Request
from serve_app.settings.tools import BuiltIn


class ClientTool(Struct):
    """A tool that the client runs, under the name that the client gave it."""

    kind: Literal["function", "custom", "apply_patch", "shell", "local_shell", "tool_search"]
    name: str
    namespace: str | None = None


class ListedTool(Struct):
    """A tool as its server lists it."""

    name: str
    input_schema: dict[str, Any] = field(default_factory=dict)
    description: str | None = None
    annotations: dict[str, Any] | None = None


class Filter(Struct):
    """Selects tools by name and by their read-only hint. An empty filter matches every tool."""

    names: list[str] | None = None
    read_only: bool | None = None

    def matches(self, tool: ListedTool) -> bool:
        is_read_only = (tool.annotations or {}).get("readOnlyHint") is True
        return (self.names is None or tool.name in self.names) and self.read_only in (None, is_read_only)


class ToolSource(Struct, kw_only=True):
    """A tool server, with the options that one request gave for it."""

    kind: Literal["mcp"] | BuiltIn
    label: str
    param: str
    """The request field that declared it."""
    server: str | None = None
    """The operator's label for the server, or a URL on the allow-list. None if only the request knew the address."""
    description: str = ""
    allowed: Filter = field(default_factory=Filter)
    always: Filter | None = None
    never: Filter | None = None
    """Approval is needed unless this matches and `always` does not."""
    meta: dict[str, Any] = field(default_factory=dict)
    """Sent as `_meta` with each call."""
    tools: list[ListedTool] | None = None
    """None until the server has listed its tools."""

    def needs_approval(self, tool: ListedTool) -> bool:
        is_waived = self.never is not None and self.never.matches(tool)
        return self.kind == "mcp" and (not is_waived or (self.always is not None and self.always.matches(tool)))


class ToolSelector(Struct):
    """An entry of `tool_choice` that selects one tool of a source, or all of them if `name` is None."""

    label: str
    name: str | None = None


class ApprovedCall(Struct):
    """A call that an earlier response asked approval for. Its result replaces the tool message with the same id."""

    id: str
    label: str
    name: str
    arguments: str


class LoopLimits(Struct):
    """The most rounds and calls in one response, and the most characters in one result."""

    rounds: int
    calls: int | None
    characters: int


class LoopPlan(Struct):
    request: Request
    """The first round's request. It declares only the client's tools, and the loop adds the server's."""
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
    """The call's index in its round."""
    text: str
    failure: Failure | None = None


class ResultWithImages(ToolResult, tag=6):
    images: list[str] = field(default_factory=list)
    """In base64. The model sees them behind the text."""


class WindowFull(Struct, array_like=True, tag=5):
    """The next round's prompt does not fit."""


LoopStep = Listing | CallsStarted | ToolResult | ResultWithImages | WindowFull
