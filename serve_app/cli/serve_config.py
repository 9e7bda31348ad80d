"""The Serve config that `baton serve` runs, from its options or from a file."""

import argparse
from pathlib import Path
from typing import Any

import yaml

from deployments.contracts.errors import SettingsError
from deployments.generate.engines import ENGINES
from deployments.generate.engines.arguments import SharedArgs
from serve_app.cli.cluster import has_gpu_device
from serve_app.cli.model_options import model_settings

IMPORT_PATH = "serve_app:build_app"
MODEL_IMPORT_PATH = "serve_app:build_model"


def serve_config(options: argparse.Namespace) -> dict[str, Any]:
    model = _with_vllms_flags(model_settings(options), options)
    shared = {
        key: getattr(options, key)
        for key in ("force_include_usage", "replace_media", "store", "allow_keyless", "cors_origins", "cache_mib")
    }
    shared["request_log"] = options.request_log and str(Path(options.request_log).expanduser().absolute())
    shared["recorder"] = options.record and {"all": {"sample": 1}, "problems": {"problems": True}}[options.record]
    shared |= options.translation.shared
    if options.config is None:
        args = {"models": [model], **shared}
        config = {"applications": [{"name": "baton", "import_path": IMPORT_PATH, "args": args}]}
    elif model or any(shared.values()) or options.cache_mib == 0:
        raise SettingsError("With --config only --host, --port and keys can be given. Put the rest in the file.")
    else:
        config = _read(Path(options.config))
    given = {key: value for key in ("host", "port") if (value := getattr(options, key)) is not None}
    http: Any = config.get("http_options") or {}
    # Serve's own default host is every interface.
    return config | {"http_options": {"host": "127.0.0.1", "port": 8000} | http | given}


def _with_vllms_flags(model: dict[str, Any], options: argparse.Namespace) -> dict[str, Any]:
    given = options.translation.engine_args
    engine = options.engine or ("vllm" if has_gpu_device() and ENGINES["vllm"].is_installed else "transformers")
    # The other engines have a `dtype` and a `max_num_batched_tokens` too, but a GPU's values do not suit them.
    known = given.keys() if engine == "vllm" else {*SharedArgs.model_fields, "max_num_seqs"}
    if dropped := [name for name in given if name not in known]:
        options.translation.notes.append(f"The {engine} engine runs without vLLM's {', '.join(dropped)}.")
    engine_args = {name: value for name, value in given.items() if name in known} | model.get("engine_args", {})
    merged: dict[str, Any] = model | options.translation.model | ({"engine_args": engine_args} if engine_args else {})
    return merged


def _read(path: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise SettingsError(f"{path} cannot be read: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise SettingsError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(config, dict) or not config.get("applications"):
        raise SettingsError(f"{path} is not a Serve config: it lists no `applications`.")
    if not isinstance(config.get("http_options") or {}, dict):
        raise SettingsError(f"`http_options` in {path} must be a mapping.")
    return config
