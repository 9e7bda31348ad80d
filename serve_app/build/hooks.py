"""Binds the hooks that are Serve deployments, so that they become a part of the application."""

from ray import serve

from serve_app.hooks.loading import imported
from serve_app.settings import environment
from serve_app.settings.hooks import HookSettings

_COUNTING = "RAY_SERVE_COLLECT_AUTOSCALING_METRICS_ON_HANDLE"


def hook_deployments(settings: HookSettings) -> dict[str, serve.Application]:
    """By their places. One that is named twice with the same `args` is deployed once."""
    bound: dict[str, serve.Application] = {}
    by_place = {}
    for place, hook in settings.by_place():
        target = imported(place, hook)
        if isinstance(target, serve.Deployment):
            # Ingress's handles do not count requests for autoscaling, so the hook's replicas must.
            actor = dict(target.ray_actor_options or {})
            runtime_env = dict(actor.get("runtime_env") or {})
            runtime_env["env_vars"] = {_COUNTING: environment.REPLICAS[_COUNTING]} | runtime_env.get("env_vars", {})
            counting = target.options(ray_actor_options=actor | {"runtime_env": runtime_env})
            by_place[place] = bound.setdefault(repr([hook.import_path, hook.args]), counting.bind(**hook.args))
        elif isinstance(target, serve.Application):
            by_place[place] = target
    return by_place
