"""The names that clients give their conversations."""

from msgspec.structs import replace
from starlette.datastructures import Headers

from deployments.contracts.request import Request

_HEADERS = ("x-claude-code-session-id", "x-session-id", "session-id", "session_id")


def with_session(request: Request, headers: Headers) -> Request:
    """The body's `prompt_cache_key` goes before a header."""
    if request.cache_key:
        return request
    return replace(request, cache_key=next(filter(None, map(headers.get, _HEADERS)), None))
