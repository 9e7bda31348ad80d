"""A server with several keys. Each key's secret is its name."""

from tests.support.local import LocalGraph
from tests.support.scripted import scripted_model

KEYS = [f"{name}={name}" for name in ("red", "blue", "ops")]


def shared_graph(model=None, policies=None, **settings):
    graph = LocalGraph(model or scripted_model(), keys=KEYS, **settings)
    graph.services.set_limits({"keys": {"ops": {"admin": True}} | (policies or {})})
    return graph


def using(graph, name):
    graph.http.headers["x-api-key"] = name
    return graph
