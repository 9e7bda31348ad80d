"""Real clients against one real graph. `make test-clients` installs them and takes the network away."""

import json
import os
import re
import socket
import subprocess
from contextlib import contextmanager
from itertools import pairwise

import pytest
import yaml

from tests.clients import speech
from tests.support.models import KIMI, REFERENCE_MODELS, gpt_oss_in, smol_folder, smol_weights, write_script
from tests.support.scripted import TEMPLATE
from tests.support.server import ROOT, Server

INSTALLED = ROOT / ".clients"
KEY = "tide-table"
HAS_KIMI = (REFERENCE_MODELS / KIMI).is_dir()


@pytest.fixture(scope="session")
def notes(tmp_path_factory):
    path = tmp_path_factory.mktemp("notes") / "notes.txt"
    path.write_text("The lock opens at dawn.\n")
    return path


@pytest.fixture(scope="session")
def server(tmp_path_factory, notes):
    folder = tmp_path_factory.mktemp("graph")

    def scripted(name, source, speak, **settings):
        script = write_script(folder / f"{name}.jsonl", speech.script(speak, notes))
        engine_args = {"script": script, "max_model_len": 131072}
        return {"name": name, "source": str(source), "engine": "replay", "engine_args": engine_args, **settings}

    models = [
        scripted("kimi", REFERENCE_MODELS / KIMI, speech.kimi)
        if HAS_KIMI
        else scripted("qwen", smol_folder(), speech.qwen, family="qwen3", chat_template=TEMPLATE),
        scripted("gpt-oss", gpt_oss_in(tmp_path_factory.mktemp("gpt-oss")), speech.gpt_oss),
        {"name": "smol", "source": str(smol_weights()), "engine": "transformers"},
    ]
    app = {"name": "baton", "import_path": "serve_app:build_app", "args": {"models": models, "log_token_ids": True}}
    (folder / "config.yaml").write_text(yaml.safe_dump({"applications": [app]}))
    with Server.baton("--config", folder / "config.yaml", "--api-key", KEY) as server:
        server.wait_until_ready()
        yield server


@pytest.fixture(params=["kimi" if HAS_KIMI else "qwen", "gpt-oss"])
def model(request):
    return request.param


@pytest.fixture
def documented(server, model):
    """The code under a heading of the docs' page on clients."""

    def code(heading):
        section = (ROOT / "docs" / "clients.md").read_text().partition(f"\n## {heading}\n")[2]
        block = re.search(r"```\w+\n(.*?)```", section, re.DOTALL)[1]
        return block.replace("http://127.0.0.1:8000", server.url).replace("my-model", model)

    return code


@pytest.fixture
def run(tmp_path):
    """Runs a client in `tmp_path`, which is also its home, without any of the developer's credentials."""
    if [name for _, name in socket.if_nameindex() if name.startswith(("en", "eth", "wl"))]:
        pytest.fail("These tests need a network of their own. Run `make test-clients`.")
    path = os.pathsep.join([str(INSTALLED / "venv/bin"), str(INSTALLED / "node_modules/.bin"), os.environ["PATH"]])

    def run(*command, statuses=(0,), timeout=180):
        env = {"HOME": str(tmp_path), "PATH": path, "BATON_KEY": KEY}
        done = subprocess.run(
            command, cwd=tmp_path, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout
        )
        assert done.returncode in statuses, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    return run


@pytest.fixture
def turns(server):
    """Clients recover quietly from many faults, so only the server's log shows that there was none."""

    @contextmanager
    def expect(count, replays_output=True):
        start = len(server.requests())
        yield
        server.wait_for(lambda: sum("prompt_ids" in line for line in server.requests()[start:]) >= count, 10)
        lines = server.requests()[start:]
        failed = [line for line in lines if line["status"] != 200 or "error" in line]
        assert [json.dumps(line)[:300] for line in failed] == []
        ids = [(line["prompt_ids"][0], line["output_ids"][0]) for line in lines if "prompt_ids" in line]
        assert len(ids) == count
        for (prompt, output), (later, _) in pairwise(ids):
            # A client that changes the output still keeps the prompt, up to the marker that opens reasoning.
            before = prompt + output if replays_output else prompt[:-1]
            assert later[: len(before)] == before

    return expect
