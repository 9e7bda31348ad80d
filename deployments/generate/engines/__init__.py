"""The engines. Each is imported only by the replica that runs it."""

from deployments.generate.engines.base import Engine
from deployments.model.loading import Model


def start_engine(model: Model) -> Engine:
    match model.spec.engine:
        case "vllm":
            from deployments.generate.engines.vllm.engine import VllmEngine

            return VllmEngine(model)
        case "transformers":
            from deployments.generate.engines.transformers.engine import TransformersEngine

            return TransformersEngine(model)
        case "replay":
            from deployments.generate.engines.replay import ReplayEngine

            return ReplayEngine(model)
