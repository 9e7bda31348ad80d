"""Baton: what clients and operators touch. The names in `__all__` are public, and all else is internal."""

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve import Application

    from deployments.contracts.errors import BatonError, ContextOverflow, InvalidRequest, ModelNotFound, Unavailable
    from deployments.contracts.request import Conversation, Message, Request, Tool, ToolCall
    from serve_app.errors import NotFound, NotPermitted, RateLimited, Refused, Unauthorized
    from serve_app.hooks.oidc import Oidc
    from serve_app.hooks.types import Caller, Identity, Reply

__all__ = [
    "BatonError",
    "Caller",
    "ContextOverflow",
    "Conversation",
    "Identity",
    "InvalidRequest",
    "Message",
    "ModelNotFound",
    "NotFound",
    "NotPermitted",
    "Oidc",
    "RateLimited",
    "Refused",
    "Reply",
    "Request",
    "Tool",
    "ToolCall",
    "Unauthorized",
    "Unavailable",
    "build_app",
    "build_model",
]
_HOMES = (
    "deployments.contracts.errors",
    "deployments.contracts.request",
    "serve_app.errors",
    "serve_app.hooks.types",
    "serve_app.hooks.oidc",
)


def __getattr__(name: str) -> Any:
    """Imports a public name when it is first used, since every process of Baton imports this package."""
    for home in _HOMES if name in __all__ else ():
        if found := getattr(import_module(home), name, None):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def build_app(args: Mapping[str, Any]) -> "Application":
    """The builder that a Serve config names as `serve_app:build_app`."""
    from serve_app.build.application import build  # Imports Ray, which most commands do not need.
    from serve_app.settings.application import read_settings

    return build(read_settings(args))


def build_model(args: Mapping[str, Any]) -> "Application":
    """The builder for one model as an application of its own. Its `args` are one entry of `models`."""
    from serve_app.build.application import build_alone
    from serve_app.settings.application import ModelSettings, checked

    return build_alone(checked(ModelSettings, args))
