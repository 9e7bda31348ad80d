"""Starting Baton and its peers on the same engine arguments."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from benchmarks.peers.model import NAME
from serve_app.cli.cluster import free_ports
from tests.support.server import Server
from tests.support.vllm import IS_SIMULATED

BATON, PYTHON, RUST = "Baton", "vLLM, Python", "vLLM, Rust"
SERVERS = {"baton": BATON, "python": PYTHON, "rust": RUST}
VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
_START_S = 900


def flags(arguments: dict[str, Any]) -> list[str]:
    found = []
    for key, value in arguments.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            found.append(f"--{name}" if value else f"--no-{name}")
        else:
            found += [f"--{name}", value if isinstance(value, str) else json.dumps(value)]
    return found


def _baton(model: Path, engine_args: dict[str, Any], own: dict[str, Any]) -> Server:
    settings = {"source": str(model), "name": NAME, "family": "hermes", "engine": "vllm", "engine_args": engine_args}
    settings |= own
    if IS_SIMULATED:
        settings["actor_options"] = {"num_gpus": 0}
    app = {"name": "baton", "import_path": "serve_app:build_app", "args": {"models": [settings]}}
    (config := model.parent / "baton.yaml").write_text(yaml.safe_dump({"applications": [app]}))
    return Server.baton("--config", config)


def _vllm(model: Path, engine_args: dict[str, Any], is_rust: bool) -> Server:
    [port] = free_ports(1)
    front_end = {
        "host": "127.0.0.1",
        "port": port,
        "served_model_name": NAME,
        "tool_call_parser": "hermes",
        "enable_auto_tool_choice": True,
        "enable_prompt_tokens_details": True,
    }
    if not is_rust:
        front_end["disable_uvicorn_access_log"] = True
    command = [*VLLM, "serve", str(model), *flags(front_end | engine_args)]
    return Server.on_plain_ray(command, port, {"VLLM_USE_RUST_FRONTEND": str(int(is_rust))})


@contextmanager
def serving(name: str, model: Path, engine_args: dict[str, Any], log: Path, **settings: Any) -> Iterator[Server]:
    """The `settings` are those of Baton's model. The folder above `model` gets Baton's config."""
    with _baton(model, engine_args, settings) if name == BATON else _vllm(model, engine_args, name == RUST) as server:
        try:
            server.wait_for(server.is_healthy, _START_S)
            yield server
        finally:
            log.write_text(server.log)
