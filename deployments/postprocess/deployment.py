"""The Postprocess deployment: one pool of replicas for all models."""

from typing import Any

from ray.serve.handle import DeploymentHandle
from ray.util.metrics import Counter

from deployments.contracts.model import ModelSpec
from deployments.postprocess.stage import PostprocessStage
from deployments.runtime.memory import limit_caches
from deployments.runtime.ray_private import unchecked_handle
from deployments.telemetry.reports import replica_reporter
from deployments.transport.serve import ChannelDeployment, ReplicaLimits, ServeDeployment


class Postprocess(ChannelDeployment):
    async def __init__(  # type: ignore[misc]
        self, specs: list[ModelSpec], generators: dict[str, DeploymentHandle[Any]], cache_mib: int
    ) -> None:
        limit_caches(cache_mib)

        def find_generate(spec: ModelSpec) -> ServeDeployment:
            is_external = spec.application is not None
            return ServeDeployment(
                unchecked_handle(spec.deployment, spec.application) if is_external else generators[spec.name]
            )

        outcomes = Counter("baton_tool_calls", "Tool calls by how they fit their tool.", ("model", "outcome"))
        stage = PostprocessStage(
            specs,
            find_generate,
            limits=ReplicaLimits(),
            on_tool_call=lambda model, outcome: outcomes.inc(tags={"model": model, "outcome": outcome}),
        )
        stage.connect()
        self._reporter = replica_reporter()
        await self.listen(stage.server)

    async def close(self) -> None:
        await self._reporter.close()
