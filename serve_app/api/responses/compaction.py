"""The `compaction` item, which holds a sealed summary and stands for the items before it."""

import base64
from contextlib import suppress

from deployments.contracts.errors import InvalidRequest
from serve_app.access.sealing import UNOPENED, Sealer, is_sealed
from serve_app.api.common.side_calls import summary_text
from serve_app.api.responses.ids import output_id
from serve_app.api.responses.tool_updates import CHANGING_TOOLS
from serve_app.store.records import Item
from serve_app.telemetry import request_log

_UNSEALED = "baton0."
"""The start of a summary from a server without a sealing key. The model reads it as the user's text in any case."""
_UNREADABLE = "[Earlier messages were left out here. Another server summed them up in a form that cannot be read.]"


def compaction_item(summary: str, sealer: Sealer, response_id: str) -> Item:
    blob = sealer.seal(summary) or _UNSEALED + base64.urlsafe_b64encode(summary.encode()).decode()
    item_id = request_log.note_id(output_id("compaction", response_id, 0))
    return {"id": item_id, "type": "compaction", "encrypted_content": blob}


def _summary(blob: str, sealer: Sealer) -> str:
    text = sealer.open(blob) if is_sealed(blob) else None
    if blob.startswith(_UNSEALED):
        with suppress(ValueError):
            text = base64.urlsafe_b64decode(blob.removeprefix(_UNSEALED)).decode()
    if text is None:
        raise InvalidRequest(f"A `compaction` item {UNOPENED}.", "input")
    return summary_text(text)


def outlasts_compaction(item: Item) -> bool:
    """Whether an item instructs the model or changes a setting, which no summary can do in its place."""
    return item["type"] in CHANGING_TOOLS or (item["type"] == "message" and item.get("role") in ("system", "developer"))


def _as_message(item: Item, text: str) -> Item:
    return {"id": item.get("id"), "type": "message", "role": "user", "content": text}


def _is_own(item: Item) -> bool:
    return is_sealed(blob := item["encrypted_content"]) or blob.startswith(_UNSEALED)


def in_context(items: list[Item], as_sent: list[Item], sealer: Sealer) -> tuple[list[Item], list[Item]]:
    """The items that the model reads, of both lists. Each compaction that is left has become a message."""
    if not (places := [place for place, item in enumerate(items) if item["type"] == "compaction"]):
        return items, as_sent
    last = next((place for place in reversed(places) if _is_own(items[place])), 0)
    # A client that has dropped the replies itself has kept the other messages on purpose.
    is_pruned = all(item.get("role") == "user" or outlasts_compaction(item) for item in items[:last])
    kept = [place for place in range(last) if is_pruned or items[place].get("role") in ("system", "developer")]
    kept += range(last, len(items))
    messages = {
        place: _as_message(item, _summary(item["encrypted_content"], sealer) if _is_own(item) else _UNREADABLE)
        for place in kept
        if (item := items[place])["type"] == "compaction"
    }
    return [messages.get(place, items[place]) for place in kept], [
        messages.get(place, as_sent[place]) for place in kept
    ]
