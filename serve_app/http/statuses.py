"""The HTTP status of each class of error, which is the same in every API."""

from deployments.contracts.errors import BatonError, InvalidRequest, ModelNotFound, RequestTooLarge, Unavailable
from serve_app.errors import ClientLeft, Forbidden, NotFound, NotPermitted, RateLimited, TooSlow, Unauthorized

_STATUSES: dict[type, int] = {
    InvalidRequest: 400,
    Unauthorized: 401,
    Forbidden: 403,
    NotPermitted: 403,
    NotFound: 404,
    ModelNotFound: 404,
    TooSlow: 408,
    RequestTooLarge: 413,
    RateLimited: 429,
    ClientLeft: 499,
    BatonError: 500,
    Unavailable: 503,
}


def error_status(error: BatonError) -> int:
    return next(_STATUSES[cls] for cls in type(error).__mro__ if cls in _STATUSES)
