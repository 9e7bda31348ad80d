"""How one stage calls the next."""

from collections.abc import Callable
from typing import Any

from ray.serve.handle import DeploymentHandle


def remote_method(handle: DeploymentHandle[Any], name: str, *, stream: bool = False) -> Callable[..., Any]:
    """A deployment's method, called over gRPC whatever the environment of the process that built the graph."""
    call: Callable[..., Any] = handle.options(method_name=name, stream=stream, _by_reference=False).remote
    return call
