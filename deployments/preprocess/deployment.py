"""The Preprocess deployment: one pool of replicas for all models."""

from deployments.contracts.model import ModelSpec
from deployments.preprocess.stage import PreprocessStage
from deployments.runtime.memory import limit_caches
from deployments.telemetry.reports import replica_reporter
from deployments.transport.serve import ChannelDeployment, ReplicaLimits


class Preprocess(ChannelDeployment):
    async def __init__(self, specs: list[ModelSpec], cache_mib: int) -> None:  # type: ignore[misc]
        limit_caches(cache_mib)
        stage = PreprocessStage(specs, limits=ReplicaLimits())
        self._reporter = replica_reporter()
        await self.listen(stage.server)

    async def close(self) -> None:
        await self._reporter.close()
