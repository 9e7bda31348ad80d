"""For the routes that cannot do without the store."""

from typing import TypeVar

from deployments.contracts.errors import InvalidRequest

Store = TypeVar("Store")


def needed(store: Store | None) -> Store:
    if store is None:
        raise InvalidRequest("This request needs the response store, which is turned off on this server.")
    return store
