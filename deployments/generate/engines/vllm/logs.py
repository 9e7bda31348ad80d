"""vLLM's logging inside a Serve replica."""

import logging
import re
from logging.handlers import MemoryHandler
from pathlib import Path

from vllm import AsyncEngineArgs
from vllm.logger import configure_logging_if_needed

from deployments.runtime.ray_private import worker_output_file

_EXCEPTION = re.compile(r" ERROR [^\]\n]+\] ([\w.]*(?:Error|Exception): .+)")
_NO_MEMORY = re.compile("OutOfMemoryError|No available memory for the cache blocks")
_TOO_LARGE = "The model is too large for the GPU's memory: raise `tensor_parallel_size`, or take a quantized one."


def configure_logging(arguments: AsyncEngineArgs) -> None:
    """vLLM does it with `dictConfig`, which closes every handler in the process. Serve's would never write again."""
    handlers = logging.getLogger("ray.serve").handlers
    targets = {handler: handler.target for handler in handlers if isinstance(handler, MemoryHandler)}
    configure_logging_if_needed(arguments.create_logging_config())
    for handler, target in targets.items():
        handler.setTarget(target)  # A closed file handler opens its file again.


def cause_of_failed_start() -> str | None:
    """vLLM's error says only "see root cause above". Its processes write that to the file of Ray's worker."""
    path = worker_output_file()
    found = path and _EXCEPTION.search(Path(path).read_text(errors="replace"))
    if not found:
        return None
    return f"{_TOO_LARGE if _NO_MEMORY.search(found[1]) else found[1]} The engine's log is {path}"
