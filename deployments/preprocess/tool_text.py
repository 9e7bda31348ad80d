"""Writes tools, calls and results as message text, for templates that have no support for them."""

import json
from typing import Any

from deployments.contracts.json_text import check_depth, read_json
from deployments.contracts.request import ToolCall
from deployments.families.calls import Calls
from deployments.families.spelling import spell_calls


def declarations(tools: list[dict[str, Any]], syntax: Calls) -> str:
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    example = spell_calls(syntax, [("FUNCTION_NAME", {"PARAMETER_NAME": "VALUE"})])
    return (
        f"You can call these functions:\n<tools>\n{listing}\n</tools>\n\nWrite a call in exactly this form:\n{example}"
    )


def with_calls(content: str, calls: list[tuple[str, dict[str, Any]]], syntax: Calls) -> str:
    text = spell_calls(syntax, calls)
    return f"{content}\n{text}" if content else text


def result(content: str) -> str:
    return f"<tool_response>\n{content}\n</tool_response>"


def arguments_of(call: ToolCall) -> dict[str, Any]:
    try:
        value = read_json(call.arguments)
        check_depth(value)
    except ValueError:
        value = None
    # A call that was cut off must not fail every later turn, and the model should still see what it wrote.
    return value if isinstance(value, dict) else {"raw_arguments": call.arguments}
