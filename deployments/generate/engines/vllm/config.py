"""Converts a model's settings to vLLM's configuration.

`tests/vllm/test_config.py` lists how the result differs from that of `vllm serve`.
"""

import dataclasses
import difflib
import os
from argparse import ArgumentTypeError
from typing import Any, get_args

from pydantic import TypeAdapter
from vllm import AsyncEngineArgs
from vllm.config import VllmConfig
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import human_readable_int

from deployments.contracts.errors import SettingsError
from deployments.contracts.model import Location, ModelSpec
from deployments.generate.engines.arguments import VllmArgs
from deployments.telemetry import tracing

USAGE_CONTEXT = UsageContext.OPENAI_API_SERVER
"""vLLM sizes its batches by the GPU only as a server. As a library it takes 128 sequences and 2,048 tokens."""


def _as_field(key: str, value: Any, annotation: Any) -> Any:
    """As on vLLM's command line, a mapping becomes the config class that its field wants, and `8k` a number."""
    kinds = get_args(annotation) or (annotation,)
    try:
        if isinstance(value, str) and int in kinds and set(kinds) <= {int, type(None)}:
            return human_readable_int(value)
        for kind in kinds:
            if isinstance(value, dict) and isinstance(kind, type) and dataclasses.is_dataclass(kind):
                return TypeAdapter(kind).validate_python(value)
    except (ValueError, ArgumentTypeError) as error:
        raise SettingsError(f"engine_args.{key} is not valid: {error}") from None
    return value


def check_arguments(spec: ModelSpec) -> dict[str, Any]:
    """Refuse an argument that vLLM does not know. Return the type of each one that it knows."""
    known = {field.name: field.type for field in dataclasses.fields(AsyncEngineArgs)}
    for key in spec.engine_args.keys() - known:
        nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
        raise SettingsError(f"engine_args.{key} is not an argument of vLLM. The nearest is {nearest}.")
    return known


def engine_args(spec: ModelSpec, tokenizer: Location) -> AsyncEngineArgs:
    known = check_arguments(spec)
    defaults: dict[str, Any] = {
        "served_model_name": [spec.name],
        "mm_device_do_normalize": None,  # By what the model supports, as on the command line. The class says True.
        "scheduling_policy": "priority",  # With equal priorities it is first come, first served.
        "language_model_only": spec.vision is None,  # A tower that gets no images would only take memory.
    }
    if pooling := spec.pooling:
        defaults["runner"] = "pooling"
        if pooling.task == "embed":
            defaults["pooler_config"] = _as_field("", {"pooling_type": pooling.mode.upper()}, known["pooler_config"])
    if VllmArgs.model_validate(spec.engine_args).gpus > 1:
        # The replica holds its GPUs already. Left unset, vLLM asks Ray for them if it finds a placement group.
        defaults["distributed_executor_backend"] = "mp"
    if endpoint := tracing.endpoint():
        defaults["otlp_traces_endpoint"] = endpoint
        if "otlp_traces_endpoint" not in spec.engine_args:
            os.environ["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"] = tracing.protocol()  # vLLM has another default.
    given = {key: _as_field(key, value, known[key]) for key, value in spec.engine_args.items()}
    if spec.vision:
        given["limit_mm_per_prompt"] = {"video": 0, "audio": 0} | given.get("limit_mm_per_prompt", {})
    agreed: dict[str, Any] = {
        "model": spec.source.path,
        "revision": spec.source.commit,
        "tokenizer": tokenizer.path,
        "tokenizer_revision": tokenizer.commit,
        "max_model_len": spec.max_model_len,
    }
    return AsyncEngineArgs(**defaults | given | agreed)


def engine_config(arguments: AsyncEngineArgs) -> VllmConfig:
    return arguments.create_engine_config(USAGE_CONTEXT)
