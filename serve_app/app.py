"""The graph: four deployments and the handles between them."""

from typing import Any

import ray
from ray import serve

from deployments.contracts.model import ModelSpec
from deployments.generate.deployment import Generate
from deployments.generate.engines.arguments import VllmArgs
from deployments.postprocess.deployment import Postprocess
from deployments.preprocess.deployment import Preprocess
from serve_app import environment
from serve_app.ingress import Ingress
from serve_app.readiness import generate_name
from serve_app.resolve import default_engine, resolve
from serve_app.settings import Settings

DRAIN_S = 900
"""How long a replica that is being stopped may go on with its running replies."""


def _stage(cls: type, name: str, gpus: int = 0, **options: Any) -> Any:
    return serve.deployment(
        name=name,
        # A stream holds its place until it ends, and the engine does the queueing.
        max_ongoing_requests=4096,
        graceful_shutdown_timeout_s=DRAIN_S,
        graceful_shutdown_wait_loop_s=0.5,
        logging_config={"enable_access_log": False},
        # With a reserved CPU each, four stages would never start on two cores.
        ray_actor_options={"num_cpus": 0, "num_gpus": gpus, "runtime_env": {"env_vars": environment.REPLICAS}},
        **options,
    )(cls)


def gpus_needed(spec: ModelSpec) -> int:
    """For one Generate replica."""
    return VllmArgs.model_validate(spec.engine_args).gpus if spec.engine == "vllm" else 0


def generate_deployment(spec: ModelSpec, replicas: int) -> Any:
    placement: dict[str, Any] = {"gpus": gpus_needed(spec)}
    if spec.engine == "vllm" and spec.engine_args.get("distributed_executor_backend") == "ray":
        # vLLM starts a worker in each bundle of the replica's placement group, on any node.
        placement = {"placement_group_bundles": [{"GPU": 1}] * gpus_needed(spec), "placement_group_strategy": "PACK"}
    # Serve replaces a replica after three failed checks, and until then a dead engine looks idle.
    return _stage(Generate, generate_name(spec.name), num_replicas=replicas, health_check_period_s=1, **placement)


def build(settings: Settings) -> serve.Application:
    has_gpu = ray.is_initialized() and "GPU" in ray.cluster_resources()
    specs = [resolve(model, model.engine or default_engine(has_gpu)).spec for model in settings.models]
    generators = {
        spec.name: generate_deployment(spec, model.replicas).bind(spec)
        for spec, model in zip(specs, settings.models, strict=True)
    }
    preprocess = _stage(Preprocess, "Preprocess").bind(specs)
    postprocess = _stage(Postprocess, "Postprocess").bind(specs, generators)
    app: serve.Application = _stage(Ingress, "Ingress").bind(settings, specs, preprocess, postprocess)
    return app
