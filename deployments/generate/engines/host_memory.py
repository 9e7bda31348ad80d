"""Refuses a model whose weights cannot fit into this machine's memory, before they are downloaded or loaded."""

from contextlib import suppress
from pathlib import Path

import psutil

from deployments.contracts.errors import SettingsError
from deployments.generate.engines.arguments import TransformersArgs
from deployments.model.files import weight_bytes
from deployments.model.loading import Model

_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


def _memory_bytes() -> int:
    total: int = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # A container's limit.
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def check_host_memory(model: Model) -> None:
    config, dtype = model.config.text, TransformersArgs.model_validate(model.spec.engine_args).dtype
    stored = _BYTES.get(config.get("dtype") or config.get("torch_dtype") or "", 4)
    needed, memory = weight_bytes(model.spec.source) * _BYTES.get(dtype, stored) / stored, _memory_bytes()
    if needed > memory:
        sizes = f"need {needed / 1e9:,.1f} GB as {dtype}, and this machine has {memory / 1e9:,.1f} GB"
        raise SettingsError(f"{model.spec.source.path!r} is too large for the CPU engine: its weights {sizes}.")
