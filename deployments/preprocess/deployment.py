"""The Preprocess deployment: one pool of replicas for all models."""

from deployments.contracts.model import ModelSpec
from deployments.preprocess.stage import PreprocessStage
from deployments.transport.serve import ChannelDeployment, ReplicaLimits


class Preprocess(ChannelDeployment):
    async def __init__(self, specs: list[ModelSpec]) -> None:  # type: ignore[misc]
        await self.listen(PreprocessStage(specs, limits=ReplicaLimits()).server)
