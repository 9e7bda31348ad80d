"""Errors that a client is told about. The class decides whose fault it is.

The names of the classes are public: they appear in the request log and as a label of `baton_errors_total`.
"""

import traceback
from collections.abc import Iterable


class BatonError(Exception):
    """A failure of the server, and the base of all others. `param` names the request field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message, param)
        self.message = message
        self.param = param
        self.cause = ""
        """For the request log, if another stage or another error knows more than the client is told."""

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple[object, ...]:
        """For copies and for a handle's caller. It skips `__init__`, whose arguments a subclass may change."""
        return type(self).__new__, (type(self), *self.args), self.__dict__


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
    """The engine has died, and Serve is replacing its replica."""


class AlreadyDead(EngineDead):
    """The engine was dead before the request arrived, so the request is not to blame."""


class Lost(Unavailable):
    """A call's replica is gone or silent. Only the calling stage sees this error, and it makes the call again."""


class Abandoned(Unavailable):
    """No replica resumed the reply within `resume_timeout_s`. The calling stage does not wait a second time."""


class Poisonous(BatonError):
    """The request seems to kill the replicas that run it."""


class MissingMedia(BatonError):
    """A replica was sent only the keys of images that it lacks. Ingress then sends it those, so no client sees this."""

    @classmethod
    def of(cls, keys: Iterable[str]) -> "MissingMedia":
        return cls(" ".join(dict.fromkeys(keys)))

    @property
    def keys(self) -> list[str]:
        return self.message.split()


def cause_of(error: BaseException) -> str:
    """What lies behind a failure of the server. Only Baton's own messages are quoted, as others may quote a request."""
    while not getattr(error, "cause", "") and (inner := error.__cause__ or error.__context__):
        if not isinstance(inner, Exception):
            break
        error = inner
    if isinstance(error, BatonError):
        return error.cause or ("" if isinstance(error, InvalidRequest) else f"{type(error).__name__}: {error}")
    frames = list(traceback.walk_tb(error.__traceback__))[-1:]
    places = [f" in {frame.f_globals.get('__name__')}, line {number}" for frame, number in frames]
    return type(error).__name__ + "".join(places)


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
        MissingMedia,
    )
}
