"""The way to a server, credentials included. It lives only in memory."""

from dataclasses import dataclass, field

from serve_app.tools.records import Failure
from serve_app.tools.settings import split_url

_CONNECTION_CLOSED = -32000
_SHORTEST_SECRET = 8


class ToolFailed(Exception):
    """Its message is for the model and the client."""

    def __init__(self, message: str, failure: Failure | None = None) -> None:
        super().__init__(message)
        self.failure = failure or Failure("protocol", _CONNECTION_CLOSED)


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
        """For a server's error, which may quote the credential that it refuses."""
        secrets = [word for value in self.headers.values() for word in value.split()] + [self.url]
        for secret in secrets:
            text = text.replace(secret, "[redacted]") if len(secret) >= _SHORTEST_SECRET else text
        return text
