"""What the middleware knows about a request's path."""

from starlette.types import Scope

API_PATHS = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
}
POOLING_APIS = {
    "/v1/embeddings": "embeddings",
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), "rerank"),
    **dict.fromkeys(("/score", "/v1/score"), "score"),
}
GENERATING_APIS = {
    **POOLING_APIS,
    **{path: api for api, path in API_PATHS.items()},
    **{f"/inspect/{api}": api for api in API_PATHS},
    "/v1/responses/compact": "responses",
}
"""The paths that run a model, each with its `api` label in the metrics."""


def route_path(scope: Scope) -> str:
    """Returns the path without the application's `route_prefix`."""
    path: str = scope["path"].removeprefix(scope.get("root_path", ""))
    return path
