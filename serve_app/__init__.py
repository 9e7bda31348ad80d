"""Baton: what clients and operators touch."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve import Application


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
