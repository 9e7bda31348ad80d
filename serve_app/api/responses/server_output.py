"""The output items of tools that the server runs. A call's item stays open until its result comes."""

from contextlib import suppress
from typing import Any, ClassVar

import msgspec

from deployments.contracts.json_text import read_json
from serve_app.api.common.raw_input import RawInput
from serve_app.api.responses.output import Emit, OpenItem
from serve_app.store.records import Item
from serve_app.tools.loop import LoopCall
from serve_app.tools.pages import read_shown_page
from serve_app.tools.records import Filter, Listing, ToolResult


class ToolList(OpenItem):
    type = "mcp_list_tools"

    def __init__(self, listing: Listing) -> None:
        super().__init__({"server_label": listing.label, "tools": []})
        self._listing = listing

    def open(self, item_id: str, index: int, emit: Emit) -> None:
        super().open(item_id, index, emit)
        emit("response.mcp_list_tools.in_progress", self._locator)

    def _filled(self, text: str) -> Item:
        listing = self._listing
        # `filter` is Baton's addition to the item. It tells a later turn that the server has more tools than these.
        narrowed = {"filter": msgspec.to_builtins(listing.allowed)} if listing.allowed != Filter() else {}
        return {"tools": msgspec.to_builtins(listing.tools), "error": listing.error, **narrowed}

    def _announce(self, item: Item) -> None:
        self._emit(f"response.mcp_list_tools.{'failed' if item['error'] else 'completed'}", self._locator)


class ApprovalRequest(OpenItem):
    type = "mcp_approval_request"

    def _filled(self, text: str) -> Item:
        return {}

    def _announce(self, item: Item) -> None:
        pass


class ServerCall(OpenItem):
    _running: ClassVar[str | None] = None
    """The last part of the name of the event which reports that the tool is running."""
    result: ToolResult | None = None

    def open(self, item_id: str, index: int, emit: Emit) -> None:
        super().open(item_id, index, emit)
        emit(f"response.{self.type}.in_progress", self._locator)

    def end_arguments(self) -> None:
        pass

    def start(self) -> None:
        if self._running:
            self._emit(f"response.{self.type}.{self._running}", self._locator)

    def _announce(self, item: Item) -> None:
        if item["status"] == "completed":
            self._emit(f"response.{self.type}.completed", self._locator)


class McpCall(ServerCall):
    type = "mcp_call"

    def __init__(self, label: str, name: str, approval_request_id: str | None = None) -> None:
        names = {"server_label": label, "name": name, "approval_request_id": approval_request_id}
        super().__init__(names | {"arguments": "", "output": None, "error": None})

    def grow(self, text: str) -> None:
        self.pieces.append(text)
        self._emit("response.mcp_call_arguments.delta", {**self._locator, "delta": text})

    def end_arguments(self) -> None:
        self._emit("response.mcp_call_arguments.done", {**self._locator, "arguments": "".join(self.pieces)})

    def _filled(self, text: str) -> Item:
        if (result := self.result) is None or (failure := result.failure) is None:
            return {"arguments": text, "output": result.text if result else None}
        error: Item = {"type": "mcp_tool_execution_error", "content": [{"type": "text", "text": result.text}]}
        if failure.kind != "tool":
            kind = "http_error" if failure.kind == "http" else "mcp_protocol_error"
            error = {"type": kind, "code": failure.code, "message": result.text}
        return {"arguments": text, "error": error}

    def _announce(self, item: Item) -> None:
        super()._announce(item)
        if item["status"] == "failed":
            self._emit("response.mcp_call.failed", self._locator)


class CodeCall(ServerCall):
    type = "code_interpreter_call"
    _running = "interpreting"

    def __init__(self, response_id: str) -> None:
        super().__init__({"container_id": response_id.replace("resp_", "cntr_"), "code": "", "outputs": None})
        self._code = RawInput("code")

    def grow(self, text: str) -> None:
        self._add(self._code.feed(text))

    def end_arguments(self) -> None:
        self._add(self._code.finish())
        self._emit("response.code_interpreter_call_code.done", {**self._locator, "code": "".join(self.pieces)})

    def _add(self, text: str) -> None:
        if text:
            self.pieces.append(text)
            self._emit("response.code_interpreter_call_code.delta", {**self._locator, "delta": text})

    def _filled(self, text: str) -> Item:
        return {"code": text, "outputs": [{"type": "logs", "logs": self.result.text}] if self.result else None}


class SearchCall(ServerCall):
    type = "web_search_call"
    _running = "searching"

    def __init__(self, name: str, arguments: str) -> None:
        given: dict[str, Any] = {}
        with suppress(ValueError, AttributeError):
            given = {key: value for key, value in read_json(arguments).items() if isinstance(value, str)}
        action: Item
        if name == "find" or "pattern" in given:
            action = {"type": "find_in_page", "pattern": given.get("pattern", ""), "url": ""}
        elif name == "open" or "url" in given:
            url = given.get("url", given.get("id", ""))
            action = {"type": "open_page", "url": url if "://" in url else None}
        else:
            query = given.get("query", next(iter(given.values()), ""))
            action = {"type": "search", "query": query, "queries": [query]}
        super().__init__({"action": action})

    def _filled(self, text: str) -> Item:
        """`results` holds the whole text that the model read, so that a later turn can show it again."""
        if self.result is None:
            return {}
        action, shown = dict(self._fields["action"]), read_shown_page(self.result.text)
        found = {"type": "text_result", "snippet": self.result.text}
        if shown and shown.page:
            found |= {"title": shown.page.title, "url": shown.page.url}
            action |= {} if action["type"] == "search" else {"url": shown.page.url}
        elif shown and action["type"] == "search":
            action["sources"] = [{"type": "url", "url": link.url} for _, link in shown.results]
        return {"action": action, "results": [found]}


def streamed_item(call: LoopCall, response_id: str) -> ServerCall | None:
    """Returns the item for a call that is beginning, or None if the item needs the complete arguments."""
    assert call.target is not None
    source = call.target.source
    if call.disposition != "run" or source.kind == "web_search":
        return None
    return McpCall(source.label, call.target.listed.name) if source.kind == "mcp" else CodeCall(response_id)


def whole_item(call: LoopCall, arguments: str, was_cut: bool) -> OpenItem | None:
    assert call.target is not None
    source, name = call.target.source, call.target.listed.name
    if call.disposition == "run":
        return SearchCall(name, arguments)
    if call.disposition == "ask" and not was_cut:  # Half a call must not be approved.
        return ApprovalRequest({"server_label": source.label, "name": name, "arguments": arguments})
    return None
