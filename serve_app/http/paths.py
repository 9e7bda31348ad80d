"""What the middleware knows about a request's path."""

from starlette.types import Scope

GENERATING_APIS = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completions",
    "/v1/responses": "responses",
    "/v1/responses/compact": "responses",
    "/v1/messages": "messages",
}
"""The paths that run a model, each with its `api` label in the metrics."""


def route_path(scope: Scope) -> str:
    """Returns the path without the application's `route_prefix`."""
    path: str = scope["path"].removeprefix(scope.get("root_path", ""))
    return path
