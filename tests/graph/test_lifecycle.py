"""Starting and stopping. Each test has a graph of its own."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import openai
import psutil
import pytest
import yaml
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect

from serve_app.cli.cluster import free_ports
from tests.support.models import SMOL, smol_folder, variant
from tests.support.server import BIN, ROOT, Server


def stream(server, **fields):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=120)
    return client.chat.completions.create(
        model="m", messages=[{"role": "user", "content": "What is the capital of France?"}], stream=True, **fields
    )


def test_plain_serve_run_has_the_fast_path(tmp_path):
    config = yaml.safe_load((ROOT / "configs" / "cpu.yaml").read_text())
    [port] = free_ports(1)
    config["http_options"]["port"] = port
    config["applications"][0]["args"]["models"][0]["source"] = SMOL
    (tmp_path / "cpu.yaml").write_text(yaml.safe_dump(config))
    with Server.on_plain_ray([BIN / "serve", "run", tmp_path / "cpu.yaml"], port) as server:
        server.wait_for(server.is_healthy)
        body = '{"prompt": "What is the capital of France?", "temperature": 0}'
        reply = httpx2.post(f"{server.url}/v1/chat/completions", content=body, timeout=120).json()
        assert "Paris" in reply["choices"][0]["message"]["content"]
        assert "haproxy" in {process.name() for process in server.processes()}


def test_sigterm_lets_requests_finish_and_leaves_no_process():
    arguments = ["--name", "m", "--engine", "replay", "--engine-arg", "step-ms=50", "--replicas", 2]
    with Server.baton(smol_folder(), *arguments, "--force-include-usage") as server, ExitStack() as stack:
        server.wait_until_ready()
        assert len(server.replicas("Generate-m")) == 2
        chunks = stream(server, max_tokens=160)
        address = f"{server.url.replace('http', 'ws')}/v1/responses"
        socket = stack.enter_context(connect(address, proxy=None, max_queue=None))
        # The padding takes the message past uvicorn's own limit.
        socket.send(json.dumps({"type": "response.create", "input": "Go.", "max_output_tokens": 160}) + " " * 2**24)
        assert json.loads(socket.recv(120))["type"] == "response.created"
        url = f"{server.url}/v1/completions"
        huge = {"prompt": "ebb and flow " * 400_000, "truncate_prompt_tokens": 9}
        in_preprocess = ThreadPoolExecutor().submit(httpx2.post, url, json=huge, timeout=120)
        time.sleep(1)
        server.process.send_signal(signal.SIGTERM)
        server.wait_for(lambda: not server.is_healthy())
        assert httpx2.post(url, json={"prompt": "late"}).json()["error"]["message"] == "The server is shutting down."
        assert in_preprocess.result().status_code == 200
        assert list(chunks)[-1].usage.completion_tokens == 160
        events = []
        with pytest.raises(ConnectionClosedError, match="1012"):
            events.extend(map(json.loads, socket))
        assert events[-1]["response"]["usage"]["output_tokens"] == 160
        assert server.process.wait(60) == 0
        psutil.wait_procs(server.processes(), timeout=5)
        assert server.processes() == []


def test_sigterm_to_the_whole_group_ends_the_command():
    """As `timeout` sends it, and systemd by default."""
    with Server.baton(smol_folder(), "--name", "m", "--engine", "replay", "--engine-arg", "step-ms=50") as server:
        server.wait_until_ready()
        with stream(server, max_tokens=8000):
            os.killpg(server.process.pid, signal.SIGTERM)
            assert server.process.wait(60) != 0
        assert "Signal only this process" in server.log
        psutil.wait_procs(server.processes(), timeout=5)
        assert server.processes() == []


def test_an_engine_that_cannot_start_ends_the_command_with_the_cause(tmp_path):
    with Server.baton(variant(tmp_path, model=None), "--name", "m", "--engine", "transformers") as server:
        assert server.process.wait(300) == 1
        assert "baton: Generate-m could not start" in server.log
        assert "model.safetensors" in server.log
        assert "Traceback" not in server.log
