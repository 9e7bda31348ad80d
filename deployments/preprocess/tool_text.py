"""Tools, calls and results as message text in the Hermes form, for templates that know none."""

import json
from typing import Any

from deployments.contracts.request import ToolCall


def declarations(tools: list[dict[str, Any]]) -> str:
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    return (
        f"You can call these functions:\n<tools>\n{listing}\n</tools>\n\n"
        "To call one, write its name and arguments as JSON in this form:\n"
        '<tool_call>\n{"name": <function name>, "arguments": <arguments object>}\n</tool_call>'
    )


def with_calls(content: str, calls: list[ToolCall]) -> str:
    blocks = [
        f'<tool_call>\n{{"name": {json.dumps(call.name, ensure_ascii=False)}, "arguments": {call.arguments}}}\n'
        "</tool_call>"
        for call in calls
    ]
    return "\n".join([content, *blocks] if content else blocks)


def result(content: str) -> str:
    return f"<tool_response>\n{content}\n</tool_response>"
