"""The Serve application: four deployments and the handles between them."""

import logging
from typing import Any

import msgspec
import ray
from ray import serve

from deployments.contracts.model import ModelSpec
from deployments.generate.deployment import Generate
from deployments.generate.engines import ENGINES, engine_arguments
from deployments.postprocess.deployment import Postprocess
from deployments.preprocess.deployment import Preprocess
from deployments.runtime.memory import DEFAULT_CACHE_MIB, VISION_CACHE_MIB
from deployments.transport.slots import MAX_ONGOING_REQUESTS
from serve_app.build.hooks import hook_deployments
from serve_app.build.resolve import default_engine, resolve
from serve_app.discovery.status import PUBLISHED, ROOT
from serve_app.ingress.deployment import Ingress, IngressWithoutHttp
from serve_app.settings import environment
from serve_app.settings.application import ModelSettings, Settings
from serve_app.settings.scaling import StageSettings, serve_autoscaling

DRAIN_S = 900
"""How long a replica that is being stopped may go on with its running replies."""

_PUBLISH_PREFIXES_S = 2


def _stage(cls: type, name: str, given: StageSettings, gpus: int = 0, memory: int = 0, **options: Any) -> Any:
    # Serve reserves a CPU for each replica by default, and then four stages could not start on two cores.
    actor: dict[str, Any] = {"num_cpus": 0, "num_gpus": gpus} | ({"memory": memory} if memory else {})
    actor |= given.actor_options.model_dump(exclude_none=True)
    if given.autoscaling is not None:
        options.pop("num_replicas", None)
        options["autoscaling_config"] = serve_autoscaling("Generate" if cls is Generate else name, given.autoscaling)
    if bundles := options.get("placement_group_bundles"):  # The replica's own actor runs in the first bundle.
        own = {"CPU": actor["num_cpus"], "memory": actor.get("memory"), **actor.get("resources", {})}
        kind = {f"accelerator_type:{actor['accelerator_type']}": 0.001} if "accelerator_type" in actor else {}
        bundles[:] = [bundle | kind for bundle in bundles]
        if labels := actor.pop("label_selector", None):
            options["placement_group_bundle_label_selector"] = [labels]
        bundles[0] = bundles[0] | {resource: amount for resource, amount in own.items() if amount}
    variables = environment.REPLICAS | ({} if cls is Generate else environment.SHARED_STAGES)
    return serve.deployment(
        name=name,
        max_ongoing_requests=MAX_ONGOING_REQUESTS,
        graceful_shutdown_timeout_s=DRAIN_S,
        graceful_shutdown_wait_loop_s=0.5,
        health_check_timeout_s=15,
        logging_config={"enable_access_log": False},
        ray_actor_options=actor | {"runtime_env": {"env_vars": variables}},
        **options,
    )(cls)


def _cache_mib(given: StageSettings, default: int = DEFAULT_CACHE_MIB) -> int:
    return default if given.cache_mib is None else given.cache_mib


def _generate_cache_mib(spec: ModelSpec, given: StageSettings, default: int = DEFAULT_CACHE_MIB) -> int:
    """A vision model's replica keeps the pixels of all its conversations."""
    return _cache_mib(given, max(default, VISION_CACHE_MIB) if spec.vision and default else default)


def gpus_needed(spec: ModelSpec) -> int:
    """How many GPUs one Generate replica takes."""
    return engine_arguments(spec).gpus


def generate_deployment(spec: ModelSpec, settings: ModelSettings) -> Any:
    arguments = engine_arguments(spec)
    memory = 0 if settings.actor_options.memory else arguments.host_cache_bytes
    placement: dict[str, Any] = {"gpus": arguments.gpus, "memory": memory}
    if arguments.uses_ray_workers:
        # vLLM starts a worker in each bundle of the replica's placement group, on any node. Each holds its share
        # of the host tier.
        bundle = {"GPU": 1} | ({"memory": memory // arguments.gpus} if memory else {})
        placement = {"placement_group_bundles": [bundle] * arguments.gpus, "placement_group_strategy": "PACK"}
    return _stage(
        Generate,
        spec.deployment,
        settings,
        num_replicas=settings.replicas,
        # Serve replaces a replica after three failed checks, and until then a dead engine looks idle.
        health_check_period_s=1,
        request_router_config={"request_routing_stats_period_s": _PUBLISH_PREFIXES_S},
        **placement,
    )


def _spec(model: ModelSettings) -> ModelSpec:
    has_gpu = ray.is_initialized() and "GPU" in ray.cluster_resources()
    spec = resolve(model, model.engine or default_engine(has_gpu)).spec
    # A model that starts with zero replicas would otherwise report a misspelt key only at its first request.
    ENGINES[spec.engine].check_arguments(spec)
    if spec.format_problem:
        logging.getLogger("ray.serve").warning("%s: %s", spec.name, spec.format_problem)
    return spec


def build(settings: Settings) -> serve.Application:
    def shared(name: str, cls: type, *arguments: Any, **options: Any) -> serve.Application:
        given = getattr(settings.stages, name)
        # In an update, the old replicas serve until the new ones are up.
        stage = _stage(cls, name, given, max_surge_percent=100, **options)
        app: serve.Application = stage.bind(*arguments, _cache_mib(given, settings.cache_mib))
        return app

    specs = list(map(_spec, settings.models))
    generators = {
        spec.name: generate_deployment(spec, model).bind(spec, _generate_cache_mib(spec, model, settings.cache_mib))
        for spec, model in zip(specs, settings.models, strict=True)
    }
    preprocess, postprocess = (
        shared("Preprocess", Preprocess, specs),
        shared("Postprocess", Postprocess, specs, generators),
    )
    ingress, hooks = Ingress if settings.http else IngressWithoutHttp, hook_deployments(settings.hooks)
    # With None, Serve would not tell the replicas when a config's `user_config` is removed.
    return shared("Ingress", ingress, settings, specs, preprocess, postprocess, hooks, user_config={})


class _Root:
    """The root of an external model's application. It never runs, and keeps Serve from treating Generate as ingress."""

    def __init__(self, generate: object) -> None:
        pass


def build_alone(model: ModelSettings) -> serve.Application:
    """Build an external model. Its spec goes into `user_config`, where Ingress finds it even while no replica runs."""
    spec = _spec(model)
    published = {PUBLISHED: msgspec.to_builtins(spec)}
    generate = (
        generate_deployment(spec, model).options(user_config=published).bind(spec, _generate_cache_mib(spec, model))
    )
    never = {"min_replicas": 0, "initial_replicas": 0, "max_replicas": 1}
    root: Any = serve.deployment(name=ROOT, autoscaling_config=never, ray_actor_options={"num_cpus": 0})
    app: serve.Application = root(_Root).bind(generate)
    return app
