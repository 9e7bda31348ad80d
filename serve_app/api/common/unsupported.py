"""Refusing request fields that would change the reply and that Baton does not honour."""

from collections.abc import Mapping
from typing import Any

from deployments.contracts.errors import InvalidRequest

Unsupported = Mapping[str, tuple[Any, ...]]
"""Each field with the values, beside null, that ask for nothing."""


def refuse_unsupported(data: Mapping[str, Any], unsupported: Unsupported) -> None:
    for name, value in data.items():
        if name in unsupported and value is not None and value not in unsupported[name]:
            raise InvalidRequest(f"`{name}` is not supported. Leave it out.", name)
