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


class EngineDead(Unavailable):
    """Its replica is being replaced."""


class AlreadyDead(EngineDead):
    """It was so before the request came."""


class Lost(Unavailable):
    """A call's replica is gone or silent. Only the caller sees this, and calls again."""

    may_have_arrived = True


class Abandoned(Unavailable):
    """A stage has waited for another replica as long as it may. The stage before it need not wait again."""


class Poisonous(BatonError):
    """The request seems to kill the replicas that run it."""


class SettingsError(Exception):
    """The operator's settings or the model's files cannot be used."""


ERRORS_BY_NAME = {
    error.__name__: error
    for error in (
        BatonError,
        InvalidRequest,
        ContextOverflow,
        ModelNotFound,
        RequestTooLarge,
        Unavailable,
        EngineDead,
        AlreadyDead,
        Abandoned,
        Poisonous,
    )
}
