"""The Ingress deployment."""

from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette

from deployments.contracts.model import ModelSpec
from deployments.handles import remote_method
from serve_app.api.gate import Gate
from serve_app.api.routes import make_app
from serve_app.graph import Graph
from serve_app.readiness import Readiness
from serve_app.settings import Settings


@serve.ingress()
class Ingress:
    async def __init__(  # type: ignore[misc]
        self,
        settings: Settings,
        specs: list[ModelSpec],
        preprocess: DeploymentHandle[Any],
        postprocess: DeploymentHandle[Any],
    ) -> None:
        self._settings = settings
        self._gate = Gate()
        self._graph = Graph(
            specs,
            prepare=remote_method(preprocess, "prepare"),
            tokenize=remote_method(preprocess, "tokenize"),
            detokenize=remote_method(preprocess, "detokenize"),
            reply=remote_method(postprocess, "reply", stream=True),
            is_ready=Readiness([spec.name for spec in specs]),
        )

    def __serve_build_asgi_app__(self) -> Starlette:
        return make_app(self._graph, self._settings, self._gate)

    async def drain(self) -> None:
        await self._gate.drain()
