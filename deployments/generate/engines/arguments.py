"""The `engine_args` of each engine. This module imports no engine, so settings can be checked anywhere."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator

from deployments.contracts.model import DEFAULT_MAX_IMAGES

_SUFFIXES = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}


class SharedArgs(BaseModel):
    """The arguments that every engine takes, and that the other stages obey too."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

    revision: str | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    max_model_len: PositiveInt | None = None
    hf_overrides: dict[str, Any] = {}
    generation_config: Literal["auto", "vllm"] = "auto"
    override_generation_config: dict[str, Any] = {}
    language_model_only: bool | None = None
    limit_mm_per_prompt: dict[str, NonNegativeInt | dict[str, NonNegativeInt]] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None

    @field_validator("max_model_len", mode="before")
    @classmethod
    def _read_suffix(cls, value: Any) -> Any:
        """As on vLLM's command line, `32k` is 32,000 and `32K` is 32,768."""
        if isinstance(value, str) and value[-1:] in _SUFFIXES:
            return float(value[:-1]) * _SUFFIXES[value[-1]]
        return value

    @property
    def max_images(self) -> int:
        """As in vLLM, a limit is a number, or a mapping that has it as `count`."""
        limits = self.limit_mm_per_prompt or {}
        limit = limits.get("image", limits.get("vision_chunk", DEFAULT_MAX_IMAGES))
        return limit if isinstance(limit, int) else limit.get("count", DEFAULT_MAX_IMAGES)

    @property
    def gpus(self) -> int:
        """How many GPUs one replica needs."""
        return 0

    @property
    def uses_ray_workers(self) -> bool:
        """Whether the engine starts a Ray worker for each GPU, instead of using GPUs that the replica holds."""
        return False

    @property
    def host_cache_bytes(self) -> int:
        """How much host memory one replica takes for a second tier of its KV cache."""
        return 0


class ReplayArgs(SharedArgs):
    step_ms: float = Field(0, ge=0)
    script: str | None = None
    max_num_seqs: PositiveInt | None = None
    max_cached_tokens: NonNegativeInt = 0

    @field_validator("script")
    @classmethod
    def _make_absolute(cls, path: str | None) -> str | None:
        """A replica may have another working directory than the process that reads the settings."""
        return path and str(Path(path).expanduser().absolute())


class TransformersArgs(SharedArgs):
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "float32"
    max_num_seqs: PositiveInt = 16
    max_num_batched_tokens: PositiveInt = 128
    max_cached_tokens: NonNegativeInt = 8192
    num_threads: PositiveInt | None = None


class VllmArgs(SharedArgs):
    """The arguments that decide where a replica runs. vLLM itself checks the others."""

    model_config = ConfigDict(extra="allow")

    tensor_parallel_size: PositiveInt = 1
    pipeline_parallel_size: PositiveInt = 1
    prefill_context_parallel_size: PositiveInt = 1
    data_parallel_size: PositiveInt = 1
    data_parallel_backend: Literal["mp"] = "mp"
    distributed_executor_backend: str | None = None
    kv_offloading_size: float | None = Field(None, ge=0)
    kv_offloading_backend: str = "native"

    @property
    def gpus(self) -> int:
        per_copy = self.tensor_parallel_size * self.pipeline_parallel_size * self.prefill_context_parallel_size
        return per_copy * self.data_parallel_size

    @property
    def uses_ray_workers(self) -> bool:
        return self.distributed_executor_backend == "ray"

    @property
    def host_cache_bytes(self) -> int:
        """Each data-parallel rank has a tier of the given size. LMCache keeps its own in a separate server."""
        if self.kv_offloading_backend != "native":
            return 0
        return int((self.kv_offloading_size or 0) * 2**30) * self.data_parallel_size
