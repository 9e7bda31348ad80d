"""How to reach an MCP server, credentials included. An address is never stored."""

import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl

from serve_app.settings.tools import split_url
from serve_app.tools.records import Failure

_CONNECTION_CLOSED = -32000
_SENSITIVE = re.compile("auth|key|token|secret|cookie|pass|sig", re.IGNORECASE)


class ToolFailed(Exception):
    """A tool could not be listed or called. The message is shown to the model and the client."""

    def __init__(self, message: str, failure: Failure | None = None) -> None:
        super().__init__(message)
        self.failure = failure or Failure("protocol", _CONNECTION_CLOSED)


class SessionExpired(ToolFailed):
    """The server has forgotten the session, and so has not looked at the request."""


@dataclass(frozen=True, repr=False)
class Address:
    url: str = ""
    transport: str | None = None
    headers: dict[str, str] = field(default_factory=dict)
    command: list[str] | None = None
    env: dict[str, str] = field(default_factory=dict)

    @property
    def is_sse(self) -> bool:
        return self.transport == "sse" if self.transport else split_url(self.url).path.rstrip("/").endswith("/sse")

    def redact(self, text: str) -> str:
        """Removes this address's credentials from a text that the server returned."""
        named = [*self.headers.items(), *self.env.items()]
        if self.url:
            parts = split_url(self.url)
            named += [
                ("auth", self.url if parts.query else ""),
                ("auth", parts.password or ""),
                *parse_qsl(parts.query),
            ]
        for name, value in named:
            # A short value of an ordinary parameter, such as a region's name, may rightly appear in a result.
            shortest = 8 if _SENSITIVE.search(name) else 20
            for word in value.split():
                text = text.replace(word, "[redacted]") if len(word) >= shortest else text
        return text
