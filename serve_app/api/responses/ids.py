"""The ids of responses and items. An item's id contains its response's, so it can be found without an index."""

import re

from deployments.contracts.errors import InvalidRequest
from serve_app.api.common.store import STORABLE_ID, storable
from serve_app.errors import NotFound
from serve_app.store.records import Item, new_id

_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "mcp_list_tools": "mcpl",
    "mcp_call": "mcp",
    "mcp_approval_request": "mcpr",
    "mcp_approval_response": "mcpa",
    "web_search_call": "ws",
    "code_interpreter_call": "ci",
    "compaction": "cmp",
    "apply_patch_call": "apc",
    "shell_call": "sh",
    "local_shell_call": "lsh",
    "tool_search_call": "tsc",
}
_WHAT = {"resp": "response", "conv": "conversation"}
_OF_RESPONSE = re.compile("[a-z]+_([0-9a-f]{32})[0-9a-f]+")


def not_found(prefix: str, given: str, param: str | None = None) -> NotFound:
    return NotFound(f"There is no {_WHAT.get(prefix, 'item')} with the id {given[:100]!r}.", param)


def checked_id(prefix: str, given: str, param: str) -> str:
    if not given.startswith(f"{prefix}_"):
        raise InvalidRequest(f"`{param}` must begin with '{prefix}_', but is {given[:100]!r}.", param)
    return storable(given)


def output_id(kind: str, response_id: str, index: int) -> str:
    return f"{_PREFIXES[kind]}_{response_id.removeprefix('resp_')}0{index:03x}"


def response_of(item_id: str) -> str | None:
    return f"resp_{match[1]}" if (match := _OF_RESPONSE.fullmatch(item_id)) else None


def with_ids(items: list[Item], earlier: list[Item], response_id: str | None = None) -> list[Item]:
    """Gives an id to each item that lacks a valid and unique one, because lists are paged by id."""
    taken = {item["id"] for item in earlier}
    base = (response_id or new_id("resp")).removeprefix("resp_")
    named = []
    for index, item in enumerate(items):
        if not (item_id := item.get("id")) or item_id in taken or not STORABLE_ID.fullmatch(item_id):
            item_id = _input_id(item, base, index)
            item = {**item, "id": item_id}
        taken.add(item_id)
        named.append(item)
    return named


def with_given_ids(items: list[Item], response_id: str) -> list[Item]:
    """Gives a stored input the ids that `with_ids` gave it, and that the store left out."""
    base = response_id.removeprefix("resp_")
    return [item if item.get("id") else item | {"id": _input_id(item, base, index)} for index, item in enumerate(items)]


def _input_id(item: Item, base: str, index: int) -> str:
    """Stored inputs depend on this form, so it must never change."""
    return f"{_PREFIXES.get(item['type'], 'item')}_{base}1{index:03x}"
