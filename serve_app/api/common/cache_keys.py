"""The key by which a client identifies a conversation, so that its turns can be routed to the same replicas."""

from msgspec.structs import replace
from starlette.types import Scope

from deployments.contracts.request import Request
from serve_app.http.headers import header

_HEADERS = (b"x-claude-code-session-id", b"x-session-id", b"session-id", b"session_id")


def with_session(request: Request, scope: Scope) -> Request:
    """Takes the key from a session header, unless the body's `prompt_cache_key` has set one."""
    if request.cache_key:
        return request
    return replace(request, cache_key=next(filter(None, [header(scope, name) for name in _HEADERS]), None))
