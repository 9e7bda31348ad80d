"""Looking up a request's headers."""

from starlette.types import Scope

_HEADERS = "baton.headers"


def header(scope: Scope, name: bytes) -> str | None:
    """Returns the first value of the header with this lower-case name.

    Every request is asked for about ten headers that it does not have. Starlette's `Headers` would scan the whole
    list and raise an exception for each, so they are indexed once.
    """
    if (index := scope.get(_HEADERS)) is None:
        index = scope[_HEADERS] = dict(reversed(list(scope["headers"])))
    value: bytes | None = index.get(name)
    return None if value is None else value.decode("latin-1")
