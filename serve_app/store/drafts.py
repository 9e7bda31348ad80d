"""Preparing a new response for the store, so that the one thread that writes has little left to do."""

from msgspec import Raw, json

from serve_app.store.files import taken_apart
from serve_app.store.packing import Packer
from serve_app.store.records import NewResponse
from serve_app.store.shared import Kind, TextList

_MAX_UNSHARED_BYTES = 2048
_MAX_UNSHARED_ITEMS = 8
_ITEMS_PER_WEIGHT = 100
MAX_SHARED_ITEMS = 5000
"""A longer input is copied whole. A row for each of its items would keep all other writes waiting."""


class Draft:
    def __init__(self, new: NewResponse, packer: Packer) -> None:
        self.new = new
        self.weight = 1 + len(new.input) // _ITEMS_PER_WEIGHT
        self.lists: dict[Kind, TextList] = {}
        sent, files = taken_apart(new.given)
        whole = new.input
        if files:
            self.lists["files"] = TextList(new.owner, files)
            pairs = zip(sent, new.given, whole, strict=True)
            whole = [
                named if own is given else own if given is named else own | {"id": named["id"]}
                for own, given, named in pairs
            ]
        is_huge = len(whole) > MAX_SHARED_ITEMS
        self.input = json.encode(whole) if is_huge or len(whole) <= _MAX_UNSHARED_ITEMS else b""
        """The input, if the turn keeps its own copy. Otherwise it is in `lists`."""
        if not is_huge and not 0 < len(self.input) <= _MAX_UNSHARED_BYTES:
            # An id that the server gave differs from turn to turn, so it is left out.
            items = [
                given if given is named or "id" not in given else given | {"id": ""}
                for given, named in zip(sent, whole, strict=True)
            ]
            self.input, self.lists["input"] = b"", TextList(new.owner, items)
        if packer.echoed:
            self.lists["echo"] = TextList(new.owner, list(map(Raw, packer.echoed)))
