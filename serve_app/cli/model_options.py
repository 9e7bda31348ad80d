"""The command-line options that describe a model, and their translation into settings."""

import argparse
import json
from typing import TYPE_CHECKING, Any

from deployments.contracts.errors import SettingsError

if TYPE_CHECKING:
    from serve_app.recognition import Recognised


def json_or_text(value: str) -> Any:
    try:
        return json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return value


def _key_value(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key.replace("-", "_"), json_or_text(value)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--engine-arg",
        dest="engine_args",
        action="append",
        type=_key_value,
        metavar="K=V",
        help="an entry of `engine_args`; V is JSON or plain text (repeatable)",
    )
    parser.add_argument(
        "--family",
        metavar="NAME|FILE",
        help="a built-in one, or YAML as `baton check` prints it (default: from the model's files)",
    )
    parser.add_argument("--chat-template", metavar="FILE", help="a Jinja template to use instead of the model's")


def model_settings(options: argparse.Namespace) -> dict[str, Any]:
    """The settings that were given, as an entry of `models`."""
    keys = ("name", "aliases", "engine", "family", "replicas", "chat_template", "max_hold_s")
    given = {key: vars(options).get(key) for key in keys}
    given |= {"source": options.model, "engine_args": dict(options.engine_args or ()) or None}
    return {key: value for key, value in given.items() if value is not None}


def named_model(options: argparse.Namespace) -> "Recognised":
    # Every command imports this file, and most need no model.
    from serve_app.build.resolve import examine
    from serve_app.settings.application import read_settings

    [settings] = read_settings({"models": [model_settings(options)]}).models
    # No engine is started. Naming vLLM lets any `engine_args` pass, whereas the other engines refuse unknown ones.
    recognised = examine(settings, "vllm")
    if pooling := recognised.model.spec.pooling:
        raise SettingsError(
            f"{settings.source!r} is a model to {pooling.task} with, so it has no template and no parser."
        )
    return recognised
