"""The rules that every response and every stream of its events must keep."""

import json
from functools import cache

import pytest
from jsonschema import Draft202012Validator
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.models import REFERENCE_MODELS, has_reference

SPEC = REFERENCE_MODELS.parent / "specs" / "openresponses-2026-04-24.openapi.json"
TERMINAL = ("response.completed", "response.incomplete", "response.failed")

_EVENT = TypeAdapter(ResponseStreamEvent)
_SERVER_CALLS = ("mcp_call", "web_search_call", "code_interpreter_call")
_WHOLE = (
    "mcp_approval_request",
    "compaction",
    "apply_patch_call",
    "shell_call",
    "local_shell_call",
    "tool_search_call",
)
_INNER = {
    "message": ["content_part.added", "output_text.done", "content_part.done"],
    "reasoning": ["content_part.added", "reasoning_text.done", "content_part.done"],
    "function_call": ["function_call_arguments.done"],
    "custom_tool_call": ["custom_tool_call_input.done"],
    **{kind: [] for kind in _WHOLE},
    "mcp_list_tools": ["mcp_list_tools.in_progress", "mcp_list_tools.completed"],
    "mcp_call": ["mcp_call.in_progress", "mcp_call_arguments.done", "mcp_call.completed"],
    "web_search_call": ["web_search_call.in_progress", "web_search_call.searching", "web_search_call.completed"],
    "code_interpreter_call": [
        f"code_interpreter_call{end}" for end in (".in_progress", "_code.done", ".interpreting", ".completed")
    ],
}


def text_of(item):
    return (
        item["content"][0]["text"]
        if "content" in item
        else item.get("arguments", item.get("input", item.get("code", "")))
    )


def said(response):
    return [(item["type"], text_of(item)) for item in response["output"]]


def _inner_events(item):
    kinds = _INNER[item["type"]]
    if item.get("status") == "incomplete" and item["type"] in _SERVER_CALLS:
        return [kind for kind in kinds if kind.endswith(("in_progress", "done"))]
    if item.get("status") == "failed" or item.get("error"):
        return kinds[:-1] + [f"{item['type']}.failed"] * item["type"].startswith("mcp")
    return kinds


def check_stream(events):
    """Returns the final response."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created"
    assert [event["type"] in TERMINAL for event in events] == [False] * (len(events) - 1) + [True]
    assert len({event["response"]["id"] for event in events if "response" in event}) == 1
    for event in events:
        _EVENT.validate_python(event)
    final = events[-1]["response"]
    Response.model_validate(final)
    indexes = [event["output_index"] for event in events if "output_index" in event]
    assert list(dict.fromkeys(indexes)) == list(range(len(final["output"])))
    # Only a call that the server runs stays open while later items are written.
    in_turn = [index for index in indexes if final["output"][index]["type"] not in _SERVER_CALLS]
    assert in_turn == sorted(in_turn)
    for index, item in enumerate(final["output"]):
        added, *inner = [event for event in events if event.get("output_index") == index]
        assert (added["type"], added["item"]["id"]) == ("response.output_item.added", item["id"])
        inner = [event for event in inner if "summary_index" not in event]
        if item["type"] not in _WHOLE:
            assert not any(added["item"].get(key) for key in ("content", "arguments", "input", "code"))
            assert "".join(event.get("delta", "") for event in inner) == text_of(item)
        if final["status"] in ("failed", "cancelled") and item["status"] == "incomplete":
            continue
        assert inner.pop()["item"] == item
        assert {event["item_id"] for event in inner} <= {item["id"]}
        annotations = [event["annotation"] for event in inner if "annotation" in event]
        assert annotations == item.get("content", [{}])[0].get("annotations", [])
        kinds = [event["type"].removeprefix("response.") for event in inner if not {"delta", "annotation"} & set(event)]
        assert kinds == _inner_events(item)
    return final


@cache
def _validator(name):
    if not has_reference(SPEC):
        pytest.skip("needs the Open Responses schema: see BATON_TEST_MODELS in docs/development.md")
    components = json.loads(SPEC.read_bytes())["components"]
    for title, schema in components["schemas"].items():
        is_event = title.endswith("StreamingEvent") and schema["properties"]["type"]["enum"] == [name]
        if title == name or is_event:
            return Draft202012Validator({"$ref": f"#/components/schemas/{title}", "components": components})
    raise AssertionError(f"The schema has no {name}.")


def check_schema(payload):
    """An event or a response fits Open Responses, except where that clashes with the SDK."""
    payload = json.loads(json.dumps(payload))
    response = payload.get("response", payload)
    if response.get("object") == "response":
        # It has no custom or namespace tools, no effort `minimal`, and allows only null as the echoed schema.
        response["tools"] = [tool for tool in response["tools"] if tool["type"] == "function"]
        response["output"] = [item for item in response["output"] if item["type"] != "custom_tool_call"]
        if response["reasoning"]["effort"] == "minimal":
            response["reasoning"]["effort"] = "low"
        if "schema" in response["text"]["format"]:
            response["text"]["format"]["schema"] = None
    if "custom_tool_call" in payload.get("type", "") + payload.get("item", {}).get("type", ""):
        return
    if "type" in payload:  # It has other names for the events of raw reasoning.
        payload["type"] = payload["type"].replace("reasoning_text", "reasoning")
    _validator(payload.get("type", "ResponseResource")).validate(payload)
