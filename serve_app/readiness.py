"""Whether the graph can serve, as Serve's controller sees it. Asking never wakes a replica."""

import asyncio

from ray import serve
from ray.serve.schema import DeploymentStatusOverview


def generate_name(model: str) -> str:
    return f"Generate-{model}"


def _serves(deployment: DeploymentStatusOverview) -> bool:
    # A deployment that has scaled to zero is healthy, and starts a replica for the next request.
    states: dict[str, int] = {str(getattr(state, "value", state)): n for state, n in deployment.replica_states.items()}
    return deployment.status == "HEALTHY" or states.get("RUNNING", 0) > 0


class Readiness:
    """Ready once the shared stages and any one model are up. It then stays so: no model's fate fails it."""

    def __init__(self, models: list[str]) -> None:
        self._app = serve.get_replica_context().app_name
        self._generators = [generate_name(model) for model in models]
        self._ready = False

    async def __call__(self) -> bool:
        if not self._ready and (app := (await asyncio.to_thread(serve.status)).applications.get(self._app)):
            up = {name for name, deployment in app.deployments.items() if _serves(deployment)}
            self._ready = up >= {"Preprocess", "Postprocess"} and not up.isdisjoint(self._generators)
        return self._ready
