"""Errors that arise only in Ingress. Those that cross a process are in `deployments.contracts.errors`."""

from deployments.contracts.errors import InvalidRequest, Unavailable


class Unauthorized(InvalidRequest):
    """The request has no valid API key."""


class NotFound(InvalidRequest):
    """The caller has no response, conversation or item with this id."""


class PreviousResponseNotFound(InvalidRequest):
    """The caller has no response that the request could continue."""


class Forbidden(InvalidRequest):
    """The request comes from a page of another site."""


class NotPermitted(InvalidRequest):
    """The caller's key may not use this model, this tool server or this route."""


class RateLimited(InvalidRequest):
    """The caller's key has too many requests at once, or has used up what it may use in a minute."""

    retry_after_s = 1


class TooSlow(InvalidRequest):
    """The request's body did not arrive in time."""


class ClientLeft(InvalidRequest):
    """The connection ended in the middle of the request's body."""


class Starting(Unavailable):
    """No replica of the model came up in time."""


class SocketEnding(InvalidRequest):
    """The WebSocket takes no more turns, and the client must open another."""


class Refused(InvalidRequest):
    """A hook has refused the request or its reply. The client gets the message."""


class HookFailed(Unavailable):
    """A hook has raised another error, or has taken too long."""
