"""Errors that arise only in Ingress. Those that cross a process are in `deployments.contracts.errors`."""

from deployments.contracts.errors import InvalidRequest


class Unauthorized(InvalidRequest):
    """The request has no valid API key."""


class NotFound(InvalidRequest):
    """The caller has no response, conversation or item with this id."""


class PreviousResponseNotFound(InvalidRequest):
    """The caller has no response that the request could continue."""
