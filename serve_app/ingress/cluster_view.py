"""The body of `/status`: the models, the replicas, the caches and the latest failures."""

from typing import Any

from serve_app.ingress.services import Services

_RESULTS = {"hit": "hits", "miss": "misses"}


async def cluster_view(services: Services, key: str) -> dict[str, Any]:
    samples = [sample for family in await services.aggregator.families() for sample in family.samples]

    def values(name: str, **labels: str) -> list[float]:
        return [value for own, given, value in samples if own == f"baton_{name}" and labels.items() <= given.items()]

    def total(name: str, **labels: str) -> int:
        return int(sum(values(name, **labels)))

    cluster, catalogue = services.cluster, services.pipeline.catalogue
    states = cluster.states()
    models = [
        {
            "id": name,
            "state": states[name],
            "family": spec.family,
            "engine": spec.engine,
            "queued": total("queued_requests", model=name),
            **{state: total("engine_requests", model=base, state=state) for state in ("running", "waiting")},
            **{state: total("conversations", model=base, state=state) for state in ("resident", "held")},
            **{f"{kind}_tokens": total("tokens_total", model=name, kind=kind) for kind in ("prompt", "cached")},
            "kv_use": values("kv_cache_use_ratio", model=base),
            "working_set_tokens": total("working_set_tokens", model=base),
            "kv_capacity_tokens": total("kv_capacity_tokens", model=base),
        }
        for name, spec in catalogue.models.items()
        if services.pipeline.may_use(spec) and (base := catalogue.bases[name].name)
    ]
    hidden = {spec.deployment for spec in catalogue.models.values() if not services.pipeline.may_use(spec)}
    caches = sorted({labels["cache"] for name, labels, _ in samples if name == "baton_cache_bytes"})
    return {
        "models": models,
        "deployments": [
            {"name": name, "running": running, "wanted": wanted}
            for name, running, wanted in cluster.replicas()
            if name not in hidden
        ],
        "caches": [
            {"name": name, "bytes": total("cache_bytes", cache=name)}
            | {many: total("cache_lookups_total", cache=name, result=one) for one, many in _RESULTS.items()}
            for name in caches
        ],
        "failures": await services.failures.latest(services.access.policies.readable(key, None)),
    }
