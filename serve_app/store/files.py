"""Keeps the images and PDFs of items apart, so that each is stored once for its owner, whichever items hold it.

In the item, a part of text stands in for each file. A release that knows no files reads it as the notice that it is.
The files of a turn's input, or of a conversation's item, are a list in `shared.py`, in the order of their stand-ins.
"""

from collections.abc import Iterator, Mapping

from msgspec import json
from sqlalchemy import Connection

from deployments.contracts.media import media_notice
from serve_app.store import shared
from serve_app.store.records import CachedItem, Item

_PARTS = {"message": "content", "function_call_output": "output", "custom_tool_call_output": "output"}
_FILE_TYPES = ("input_image", "input_file")
_MARK = "stands_for_file"


def is_file(part: Item) -> bool:
    return part["type"] in _FILE_TYPES


def _parts(item: Item) -> list[Item]:
    parts = item.get(_PARTS.get(item["type"], ""))
    return parts if isinstance(parts, list) else []


def parts_with_files(item: Item) -> list[Item]:
    """All the item's parts if a file is among them, and otherwise none."""
    if type(item) is CachedItem and not hasattr(item, "parts"):
        return []
    return parts if any(map(is_file, parts := _parts(item))) else []


def hash_ahead(item: Item) -> None:
    """Computes what storing a cached item will need. One with files is itself small without them."""
    for each in list(filter(is_file, parts_with_files(item))) or [item]:
        if not hasattr(each, "digest"):
            shared.content_hash(each)


def taken_apart(items: list[Item]) -> tuple[list[Item], list[Item]]:
    """The items with stand-ins, and their files."""
    files: list[Item] = []

    def without_files(item: Item, parts: list[Item]) -> Item:
        files.extend(filter(is_file, parts))
        stand_ins = [
            {"type": "input_text", "text": media_notice(part["type"]), _MARK: True} if is_file(part) else part
            for part in parts
        ]
        return {**item, _PARTS[item["type"]]: stand_ins}

    return [without_files(item, parts) if (parts := parts_with_files(item)) else item for item in items], files


def put_back(connection: Connection, lists: Mapping[str, list[Item]]) -> None:
    """Fills in the files of items that were just read, by the ids of their users. Their owner must be checked."""
    places = {user: found for user, items in lists.items() if (found := list(_stand_ins(items)))}
    for user, files in shared.read(connection, "files", places).items():
        for (parts, index), file in zip(places[user], files, strict=True):
            parts[index] = json.decode(file)


def _stand_ins(items: list[Item]) -> Iterator[tuple[list[Item], int]]:
    for parts in map(_parts, items):
        yield from ((parts, index) for index, part in enumerate(parts) if _MARK in part)
