"""What a hook gets and returns, beside the neutral request."""

from typing import Any

from msgspec import Struct, field

from deployments.contracts.request import ToolCall


class Identity(Struct):
    name: str
    """It takes the place of an API key's name: in the usage, in the logs, and as the owner of what is stored."""
    limits: dict[str, Any] = field(default_factory=dict)
    """As an entry of the setting `keys`, over which it takes precedence."""


class Caller(Struct):
    key: str
    """The name of the API key or the identity. It is empty on a server without either."""
    request_id: str
    path: str


class Reply(Struct):
    """One choice of one round."""

    model: str
    reasoning: str | None
    content: str | None
    tool_calls: list[ToolCall]
    finish_reason: str
