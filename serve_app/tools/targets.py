"""The server's tools as the model sees them."""

import re
from dataclasses import dataclass

from deployments.contracts.request import Tool
from serve_app.tools.records import ListedTool, ToolSource

BROWSER, PYTHON = "browser", "python"
_NATIVE_BROWSER = {"search", "open", "find"}
_CODE = {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]}


def model_facing_name(label: str, name: str) -> str:
    """Returns a tool's name for the model. It has no dot or space, which several call syntaxes would misread."""
    return re.sub(r"[^\w-]", "_", f"{label}__{name}", flags=re.ASCII)[:120]


@dataclass(frozen=True)
class ServerTool:
    source: ToolSource
    listed: ListedTool
    tool: Tool
    code_key: str | None = None
    """For a code interpreter: the name of the server's parameter for what the model calls `code`."""


def _code_key(tool: ListedTool) -> str | None:
    properties, required = tool.input_schema.get("properties"), tool.input_schema.get("required")
    if isinstance(properties, dict) and "code" in properties:
        return "code"
    return str(required[0]) if isinstance(required, list) and len(required) == 1 else None


def server_tools_of(source: ToolSource) -> list[ServerTool]:
    tools = source.tools or []
    if source.kind == "code_interpreter":
        able = [tool for tool in tools if _code_key(tool)]
        able.sort(key=lambda tool: (tool.name != PYTHON, _code_key(tool) != "code"))
        return [
            ServerTool(source, t, Tool(PYTHON, t.description or "", _CODE, False, source.param, PYTHON), _code_key(t))
            for t in able[:1]
        ]
    is_search = source.kind == "web_search"
    is_native = is_search and {tool.name for tool in tools} >= _NATIVE_BROWSER
    targets: list[ServerTool] = []
    for listed in filter(source.allowed.matches, tools):
        about = f"About {source.label}: {source.description}\n\n" if source.description and not targets else ""
        tool = Tool(
            model_facing_name(BROWSER if is_search else source.label, listed.name),
            about + (listed.description or ""),
            {"type": "object", "properties": {}} | listed.input_schema,
            param=source.param,
            native=f"{BROWSER}.{listed.name}" if is_native and listed.name in _NATIVE_BROWSER else None,
        )
        targets.append(ServerTool(source, listed, tool))
    return targets
