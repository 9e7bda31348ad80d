"""The engines, and what the rest of Baton needs to know about each before it runs.

This module imports no engine. Only the replica that runs one pays for importing vLLM or torch.
"""

import importlib.util
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from deployments.contracts.model import EngineName, ModelSpec
from deployments.generate.engines.arguments import ReplayArgs, SharedArgs, TransformersArgs, VllmArgs
from deployments.generate.engines.base import Engine
from deployments.generate.engines.host_memory import check_host_memory
from deployments.generate.engines.replay_script import Script
from deployments.model.loading import Model


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """An engine's declaration. Other code reads these facts and never branches on an engine's name."""

    start: Callable[[Model], Engine]
    arguments: type[SharedArgs]
    """The schema of its `engine_args`, which also says how many GPUs a replica needs."""
    optional_package: str | None = None
    """The package that it needs beyond Baton's own dependencies. The lock that installs it has the same name."""
    serves_adapters: bool = False
    pools: bool = True
    """Whether it serves models that embed or rank."""
    image_processors: tuple[str, ...] | None = None
    """The vision families whose towers it runs. None stands for all."""
    uses_baton_weights: bool = False
    """Whether it loads the folder that `model.files.weights` downloads, which must then hold a `config.json`."""
    enforces_grammars: bool = True
    """If so, a replica starts the grammar probe at once. Otherwise the first request with a grammar starts it."""
    check_files: Callable[[Model], None] = lambda model: None
    """Raises a `SettingsError` if a file that its arguments name cannot be used. It imports no engine."""
    check_memory: Callable[[Model], None] = lambda model: None
    """Raises a `SettingsError` if the weights cannot fit on this machine. It loads none."""
    check_arguments: Callable[[ModelSpec], None] = lambda spec: None
    """Raises a `SettingsError` for an argument that only the engine itself can judge. It may import the engine."""

    @property
    def is_installed(self) -> bool:
        return self.optional_package is None or importlib.util.find_spec(self.optional_package) is not None


def _start_vllm(model: Model) -> Engine:
    from deployments.generate.engines.vllm.engine import VllmEngine

    return VllmEngine(model)


def _check_vllm_arguments(spec: ModelSpec) -> None:
    with suppress(ImportError):  # The node that builds the application need not have vLLM.
        from deployments.generate.engines.vllm.config import check_arguments

        check_arguments(spec)


def _start_transformers(model: Model) -> Engine:
    from deployments.generate.engines.transformers.engine import TransformersEngine

    return TransformersEngine(model)


def _start_replay(model: Model) -> Engine:
    from deployments.generate.engines.replay import ReplayEngine

    return ReplayEngine(model)


def _check_replay_script(model: Model) -> None:
    if path := ReplayArgs.model_validate(model.spec.engine_args).script:
        Script(path, model.tokenizer)


ENGINES: dict[EngineName, EngineInfo] = {
    "vllm": EngineInfo(
        start=_start_vllm,
        arguments=VllmArgs,
        optional_package="vllm",
        serves_adapters=True,
        check_arguments=_check_vllm_arguments,
    ),
    "transformers": EngineInfo(
        start=_start_transformers,
        arguments=TransformersArgs,
        uses_baton_weights=True,
        check_memory=check_host_memory,
        image_processors=("idefics3", "qwen"),
    ),
    "replay": EngineInfo(
        start=_start_replay,
        arguments=ReplayArgs,
        enforces_grammars=False,
        pools=False,
        check_files=_check_replay_script,
    ),
}


def start_engine(model: Model) -> Engine:
    ENGINES[model.spec.engine].check_memory(model)
    return ENGINES[model.spec.engine].start(model)


def engine_arguments(spec: ModelSpec) -> SharedArgs:
    return ENGINES[spec.engine].arguments.model_validate(spec.engine_args)
