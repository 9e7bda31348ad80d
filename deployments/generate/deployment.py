"""The Generate deployment: one for each model, and the only one that holds a GPU."""

import asyncio
from dataclasses import asdict
from functools import partial
from typing import Any

from ray import serve

from deployments.contracts.model import ModelSpec
from deployments.generate.engines import ENGINES, start_engine
from deployments.generate.grammar.probe import probe
from deployments.generate.stage import GenerateStage
from deployments.model.loading import load_model
from deployments.runtime.memory import limit_caches
from deployments.runtime.ray_private import is_scaling_down
from deployments.telemetry import metrics
from deployments.telemetry.reports import replica_reporter
from deployments.transport.serve import ChannelDeployment, ReplicaLimits


class Generate(ChannelDeployment):
    async def __init__(self, spec: ModelSpec, cache_mib: int) -> None:  # type: ignore[misc]
        limit_caches(cache_mib)
        model = load_model(spec)
        self._name = spec.name
        if ENGINES[spec.engine].enforces_grammars and not spec.pooling:
            probe.start()
        self._engine = start_engine(model)
        try:
            await self._engine.prepare()
        except BaseException:
            self._engine.close()
            raise
        context = serve.get_replica_context()
        replica = context.replica_id.unique_id
        self._is_scaling_down = partial(is_scaling_down, context.app_name, context.deployment)
        self._stage = GenerateStage(model, self._engine, replica, ReplicaLimits())
        self._reporter = replica_reporter(self._set_gauges)
        self._watchdog = asyncio.create_task(self._stage.generator.watch())
        await self.listen(self._stage.server)

    async def reconfigure(self, _: Any) -> None:
        """Serve requires this method once there is a `user_config`. Only Ingress reads that, for an external model."""

    async def record_autoscaling_stats(self) -> dict[str, float]:
        demand = self._stage.generator.gate.demand()
        scheduled = {"held": demand.held, "kv_demand": demand.working_set / demand.capacity if demand.capacity else 0}
        return await super().record_autoscaling_stats() | asdict(self._stage.generator.load()) | scheduled

    async def record_routing_stats(self) -> dict[str, Any]:
        return self._stage.recent_prefixes.published()

    async def check_health(self) -> None:
        self._stage.generator.check_health()

    async def drain(self) -> None:
        await self._stage.drain(self._is_scaling_down)

    async def close(self) -> None:
        self._watchdog.cancel()
        await self._reporter.close()
        self._engine.close()

    def _set_gauges(self) -> None:
        load = self._stage.generator.load()
        metrics.ENGINE_REQUESTS.labels(self._name, "running").set(load.running)
        metrics.ENGINE_REQUESTS.labels(self._name, "waiting").set(load.waiting)
        metrics.KV_USE.labels(self._name).set(load.kv_use)
        if (demand := self._stage.generator.gate.demand()).capacity:
            metrics.CONVERSATIONS.labels(self._name, "resident").set(demand.resident)
            metrics.CONVERSATIONS.labels(self._name, "held").set(demand.held)
            metrics.WORKING_SET.labels(self._name).set(demand.working_set)
            metrics.KV_CAPACITY.labels(self._name).set(demand.capacity)
