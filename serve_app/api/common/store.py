"""For the routes that cannot do without the store."""

import re
from dataclasses import replace
from typing import TypeVar

from deployments.contracts.errors import InvalidRequest
from serve_app.store.records import PageQuery

Store = TypeVar("Store")

STORABLE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


def needed(store: Store | None) -> Store:
    if store is None:
        raise InvalidRequest("This request needs the response store, which is turned off on this server.")
    return store


def storable(given: str) -> str:
    """Returns the id to look up.

    An id that a database might reject, such as one with a NUL, becomes one that matches nothing.
    """
    return given if STORABLE_ID.fullmatch(given) else "?"


def storable_page(page: PageQuery) -> PageQuery:
    return replace(page, after=page.after and storable(page.after))
