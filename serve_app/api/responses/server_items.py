"""Input items that record earlier calls of the server's tools: their schemas, and the text that the model reads."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from deployments.contracts.request import ToolCall
from serve_app.http.body import JsonObject, Schema
from serve_app.settings.validation import Lenient
from serve_app.store.records import Item
from serve_app.tools.loop import text_for_model
from serve_app.tools.targets import BROWSER, PYTHON, model_facing_name

Name = Annotated[str, Field(min_length=1)]

SERVER_CALLS = ("mcp_call", "mcp_approval_request", "web_search_call", "code_interpreter_call")
_UNKNOWN = "The result of this call is not available."


class _ServerItem(Lenient):
    id: str | None = None
    status: Annotated[str, BeforeValidator(lambda s: s if s in ("incomplete", "failed") else "completed")] = "completed"


class _Listed(Lenient):
    name: Name
    input_schema: Schema = Field(default_factory=dict)
    description: str | None = None
    annotations: JsonObject | None = None


class _ToolList(_ServerItem):
    server_label: Name
    tools: list[_Listed] = Field(default_factory=list)
    error: str | None = None
    filter: JsonObject | None = None


class _ApprovalRequest(_ServerItem):
    server_label: Name
    name: Name
    arguments: str = "{}"


def _as_error(error: Any) -> Any:
    """Older SDKs send the error as a string."""
    return {"type": "mcp_tool_execution_error", "content": error} if isinstance(error, str) else error


class _McpCall(_ApprovalRequest):
    approval_request_id: str | None = None
    output: str | None = None
    error: Annotated[JsonObject, BeforeValidator(_as_error)] | None = None


class _ApprovalResponse(_ServerItem):
    approval_request_id: Name
    approve: bool
    reason: str | None = None


class _Action(Lenient):
    type: Literal["search", "open_page", "find_in_page", "find"] = "search"
    query: str | None = None
    queries: list[str] | None = None
    url: str | None = None
    pattern: str | None = None


class _Found(Lenient):
    type: Literal["text_result", "image_result"] = "text_result"
    snippet: str = ""
    title: str | None = None
    url: str | None = None


class _SearchCall(_ServerItem):
    action: _Action = _Action()
    results: list[_Found] | None = None


class _Logs(Lenient):
    type: Literal["logs", "image"] = "logs"
    logs: str = ""
    url: str | None = None


class _CodeCall(_ServerItem):
    container_id: str = ""
    code: str = ""
    outputs: list[_Logs] | None = None


SCHEMAS: dict[str, type[Lenient]] = {
    "mcp_list_tools": _ToolList,
    "mcp_call": _McpCall,
    "mcp_approval_request": _ApprovalRequest,
    "mcp_approval_response": _ApprovalResponse,
    "web_search_call": _SearchCall,
    "code_interpreter_call": _CodeCall,
}


def past_call(item: Item) -> ToolCall:
    if "server_label" in item:
        return ToolCall(item["id"], model_facing_name(item["server_label"], item["name"]), item["arguments"] or "{}")
    if item["type"] == "code_interpreter_call":
        name, arguments = PYTHON, {"code": item["code"]}
    elif (action := item["action"])["type"] == "search":
        query = action.get("query") or " ".join(action.get("queries") or ())
        name, arguments = model_facing_name(BROWSER, "search"), {"query": query}
    elif action["type"] == "open_page":
        name, arguments = model_facing_name(BROWSER, "open"), {"id": action["url"]} if action.get("url") else {}
    else:
        name, arguments = model_facing_name(BROWSER, "find"), {"pattern": action.get("pattern", "")}
    return ToolCall(item["id"], name, json.dumps(arguments, ensure_ascii=False))


def _error_text(error: Item) -> str:
    content = error.get("message", error.get("content"))
    blocks = content if isinstance(content, list) else [content]
    return "\n".join(str(block.get("text", "") if isinstance(block, dict) else block) for block in blocks)


def _outcome(item: Item) -> str:
    if item.get("error"):
        return text_for_model(_error_text(item["error"]), has_failed=True)
    parts = item.get("results", item.get("outputs"))
    text = item.get("output") if parts is None else "\n".join(p.get("snippet", p.get("logs", "")) for p in parts)
    return _UNKNOWN if text is None else text_for_model(text, item["status"] == "failed")


def outcomes(items: list[Item]) -> dict[str, str]:
    """Returns the result text of each server call, by item id. An approved call is keyed by its approval request."""
    told: dict[str, str] = {}
    answered: set[str] = set()
    for item in items:
        if (kind := item["type"]) not in SCHEMAS:
            continue
        request_id = item.get("approval_request_id")
        if kind == "mcp_approval_request":
            told[item["id"]] = "The user has not approved this call, so it was not run."
        elif kind in SERVER_CALLS:
            told[key := request_id if request_id in told else item["id"]] = _outcome(item)
            answered.add(key)
        elif kind == "mcp_approval_response" and request_id in told and request_id not in answered:
            answered.add(request_id)
            refusal = f"The user declined this call. {item.get('reason', '')}".rstrip()
            told[request_id] = _UNKNOWN if item["approve"] else refusal
    return told
