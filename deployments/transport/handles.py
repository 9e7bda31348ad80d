"""How one stage calls the next."""

from collections.abc import Callable
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.contracts.model import ModelSpec


def remote_method(handle: DeploymentHandle[Any], name: str, *, stream: bool = False) -> Callable[..., Any]:
    """A deployment's method, called over gRPC whatever the environment of the process that built the graph."""
    # Serve's default, cloudpickle, costs several times as much, and only plain data crosses.
    serializers: dict[str, Any] = dict.fromkeys(("request_serialization", "response_serialization"), "pickle")
    call: Callable[..., Any] = handle.options(
        method_name=name, stream=stream, _by_reference=False, **serializers
    ).remote
    return call


class Generators:
    """The one place where a model leads to its Generate deployment, in this application or in its own."""

    def __init__(self, own: dict[str, DeploymentHandle[Any]]) -> None:
        self._calls: dict[tuple[str | None, str], Callable[..., Any]] = {
            (None, name): remote_method(handle, "generate", stream=True) for name, handle in own.items()
        }

    def of(self, spec: ModelSpec) -> Callable[..., Any]:
        if (key := (spec.application, spec.name)) not in self._calls:
            handle = serve.get_deployment_handle(spec.deployment, spec.application, _check_exists=False)
            self._calls[key] = remote_method(handle, "generate", stream=True)
        return self._calls[key]
