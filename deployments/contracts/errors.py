"""Errors that a client is told about. The class decides whose fault it is."""


class BatonError(Exception):
    """A failure of the server, and the base of all others. `param` names the request field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message, param)  # Pickle rebuilds an exception from these arguments.
        self.message = message
        self.param = param

    def __str__(self) -> str:
        return self.message


class InvalidRequest(BatonError):
    """The request cannot be served as it stands."""


class ContextOverflow(InvalidRequest):
    """The prompt leaves no room for a reply."""


class ModelNotFound(InvalidRequest):
    """The request names a model that is not served."""


class RequestTooLarge(InvalidRequest):
    """The request's body is over the size limit."""


class Unavailable(BatonError):
    """A replica or its engine is overloaded or gone. The same request may succeed later."""


class SettingsError(Exception):
    """The operator's settings or the model's files cannot be used."""


ERRORS_BY_NAME = {
    error.__name__: error
    for error in (BatonError, InvalidRequest, ContextOverflow, ModelNotFound, RequestTooLarge, Unavailable)
}
