"""Stored responses on the real graph, with two Ingress replicas. Through PgBouncer if there is one, and else SQLite."""

import signal
import sys
import time
from contextlib import ExitStack

import openai
import pytest
import yaml

from serve_app.cli.cluster import free_ports
from tests.support.models import smol_folder
from tests.support.pgbouncer import PgBouncer
from tests.support.responses import check_stream, said
from tests.support.scripted import PORT, scripted_settings
from tests.support.server import Server

TOOLS = [{"type": "function", "name": "get_tide", "parameters": PORT}, {"type": "custom", "name": "apply_patch"}]
SONG = {"model": "m", "input": "Sing.", "tools": TOOLS}
TWO_NODES = """
import sys, ray
from ray import serve
from ray.cluster_utils import Cluster
from serve_app import build_app

cluster = Cluster(initialize_head=True, head_node_args={"object_store_memory": 10**8, "include_dashboard": False})
cluster.add_node(object_store_memory=10**8)
ray.init(cluster.address)
serve.start(proxy_location="Disabled")
app = build_app({"models": [{"source": sys.argv[1], "engine": "replay"}]})
ingress = app._bound_deployment
serve.run(ingress.options(num_replicas=2, max_replicas_per_node=1).bind(*ingress.init_args))
"""


@pytest.fixture
def store(request, sqlite):
    with ExitStack() as stack:
        try:
            url = stack.enter_context(PgBouncer(request.getfixturevalue("postgres"))).new_database()
        except pytest.skip.Exception:
            url = sqlite
        yield url


@pytest.fixture
def config(store, tmp_path):
    model = {"source": str(smol_folder()), "name": "m", "engine": "replay", **scripted_settings(step_ms=5)}
    app = {
        "name": "baton",
        "import_path": "serve_app:build_app",
        "args": {"models": [model], "store": store},
        "deployments": [{"name": "Ingress", "num_replicas": 2}],
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"applications": [app]}))
    return tmp_path / "config.yaml"


def responses(port, key):
    url = f"http://127.0.0.1:{port}/v1"
    return openai.OpenAI(
        base_url=url, api_key=key, max_retries=0, timeout=120, _strict_response_validation=True
    ).responses


def own_port(replica):
    """Behind HAProxy, each Ingress replica serves HTTP itself."""
    return min(socket.laddr.port for socket in replica.net_connections() if socket.status == "LISTEN")


def wait_for_text(stream):
    """The events up to the first of the answer."""
    events = []
    for event in stream:
        events.append(event.to_dict())
        if event.type == "response.output_text.delta":
            stream.close()
            return events
    raise AssertionError("There was no answer.")


@pytest.mark.skipif(sys.platform != "linux", reason="replicas have ports of their own only behind HAProxy")
def test_responses_outlive_their_client_their_replica_and_the_graph(config):
    with Server.baton("--config", config, "--api-key", "ops=old") as server:
        server.wait_until_ready()
        doomed, survivor = server.replicas("Ingress")
        one, other = responses(own_port(doomed), "old"), responses(own_port(survivor), "old")
        with pytest.raises(openai.AuthenticationError):
            responses(server.port, "wrong").create(**SONG)

        with one.stream(**SONG) as stream:
            song = stream.get_final_response()
        second = other.create(model="m", input="hello", previous_response_id=song.id)
        assert second.usage.input_tokens > song.usage.output_tokens

        begun = wait_for_text(one.create(**SONG, background=True, stream=True))
        with other.stream(response_id=begun[0]["response"]["id"], starting_after=len(begun) - 1) as stream:
            assert next(iter(stream)).sequence_number == len(begun)
            assert stream.get_final_response().output_text == song.output_text

        endless = wait_for_text(one.create(model="m", input="x", background=True, stream=True))[0]["response"]["id"]
        assert other.cancel(endless).status == "cancelled"

        begun = wait_for_text(one.create(**SONG, background=True, stream=True))
        doomed.kill()
        killed = begun[0]["response"]["id"]
        assert other.retrieve(killed).status == "in_progress"
        events = [event.to_dict() for event in other.retrieve(killed, stream=True)]
        assert events[: len(begun)] == begun
        assert said(check_stream(events)) == said(song.to_dict())

        stored = {key: other.retrieve(key) for key in (song.id, second.id, endless, killed)}
        assert stored[endless].status == "cancelled"
        interrupted = other.create(model="m", input="x", background=True, max_output_tokens=1200)
        time.sleep(0.5)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert "hush" not in server.log

    with Server.baton("--config", config, "--api-key", "ops=new") as server:
        server.wait_until_ready()
        client = responses(server.port, "new")
        assert {key: client.retrieve(key) for key in stored} == stored
        assert [event.to_dict() for event in client.retrieve(killed, stream=True)] == events
        resumed = check_stream([event.to_dict() for event in client.retrieve(interrupted.id, stream=True)])
        assert (resumed["status"], resumed["usage"]["output_tokens"]) == ("incomplete", 1200)
        sealed = {"type": "reasoning", "summary": [], "encrypted_content": song.output[0].encrypted_content}
        assert client.input_tokens.count(input=[sealed, {"role": "user", "content": "hello"}]).input_tokens > 200


def test_sqlite_is_refused_when_ingress_is_on_several_nodes():
    [port] = free_ports(1)
    with Server.on_plain_ray([sys.executable, "-c", TWO_NODES, str(smol_folder())], port) as server:
        server.wait_for(lambda: "Ingress runs on several nodes" in server.log)
