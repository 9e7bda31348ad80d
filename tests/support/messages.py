"""The rules that every stream of Messages events must keep."""

import re

from anthropic.types import RawMessageStreamEvent
from pydantic import TypeAdapter
from pydantic_core import from_json

_EVENT = TypeAdapter(RawMessageStreamEvent)
_ORDER = re.compile(
    "message_start "
    "((text (text_delta )*|thinking (thinking_delta )*signature_delta |tool_use (input_json_delta )*)"
    "content_block_stop )*message_delta message_stop "
)


def check_stream(events):
    """Returns the message that the events add up to."""
    events = [event for event in events if event["type"] != "ping"]
    kinds = [event.get("content_block", event.get("delta", {})).get("type", event["type"]) for event in events]
    assert _ORDER.fullmatch(" ".join(kinds) + " "), kinds
    blocks = []
    for event in events:
        _EVENT.validate_python(event)
        if "content_block" in event:
            blocks.append(dict(event["content_block"]))
            assert not any(blocks[-1].get(key) for key in ("text", "thinking", "signature", "input"))
        if "index" in event:
            assert event["index"] == len(blocks) - 1
            for key in event.get("delta", {}).keys() - {"type"}:
                blocks[-1][key] = blocks[-1].get(key, "") + event["delta"][key]
    ending = events[-2]
    for block in blocks:
        if arguments := block.pop("partial_json", None):
            block["input"] = from_json(arguments, allow_partial=ending["delta"]["stop_reason"] != "tool_use")
    return events[0]["message"] | ending["delta"] | {"content": blocks, "usage": ending["usage"]}


def said(message):
    return [(b["type"], b.get("text", b.get("thinking", b.get("input")))) for b in message["content"]]
