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

from deployments.generate.stop_tokens import end_token_ids
from tests.clients import long_session, speech
from tests.support.models import (
    KIMI,
    MINI_LM,
    RANKER,
    REFERENCE_MODELS,
    gpt_oss_in,
    has_reference,
    load,
    smol_folder,
    smol_weights,
    variant,
    write_script,
)
from tests.support.published import load_published
from tests.support.scripted import TEMPLATE
from tests.support.server import ROOT, Server
from tests.support.vision import folder_of, photograph
from tests.support.vllm import RANDOM_WEIGHTS, simulated, two_layers

INSTALLED = ROOT / ".clients"
KEY = "tide-table"
CONTEXT = 131072
QWEN35 = "Qwen--Qwen3.5-35B-A3B"
HAS_KIMI = has_reference(REFERENCE_MODELS / KIMI)


@pytest.fixture(scope="session")
def notes(tmp_path_factory):
    path = tmp_path_factory.mktemp("notes") / "notes.txt"
    path.write_text("The lock opens at dawn.\n")
    path.with_name("admiral.jpg").write_bytes(photograph())
    return path


@pytest.fixture(scope="session")
def pages(tmp_path_factory):
    long_session.write_pages(folder := tmp_path_factory.mktemp("pages"))
    return folder


@pytest.fixture(scope="session", params=["replay", pytest.param("vllm", marks=pytest.mark.vllm)])
def engine(request):
    return request.param


def on_vllm(folder, source, lines, settings):
    """The simulated GPU favours the script's tokens, and the grammar has to let each of them through."""
    model = load(source, **settings)
    ends = end_token_ids(model)
    spoken = [(line["when"], model.tokenizer.encode(line["output"])) for line in lines]
    lines = [{"when": when, "token_ids": ids if ids[-1] in ends else [*ids, ends[0]]} for when, ids in spoken]
    config = two_layers(model.vocabulary_size) | {"max_position_embeddings": CONTEXT}
    script = simulated(script=write_script(folder / "script.jsonl", lines))
    engine_args = RANDOM_WEIGHTS | script | {"max_model_len": CONTEXT}
    return {
        "source": str(variant(folder, source, config=config)),
        "family": model.spec.family,
        "engine_args": engine_args,
        "actor_options": {"num_gpus": 0},
    }


@pytest.fixture(scope="session")
def server(tmp_path_factory, notes, pages, engine):
    def scripted(name, source, speak, **settings):
        folder, lines = tmp_path_factory.mktemp(name), speech.script(speak, notes)
        if engine == "vllm":
            return {"name": name, "engine": engine, **settings, **on_vllm(folder, source, lines, settings)}
        script = write_script(folder / "script.jsonl", lines + long_session.script(speak, pages))
        engine_args = {"script": script, "max_model_len": CONTEXT, "max_cached_tokens": 2 * CONTEXT}
        return {"name": name, "source": str(source), "engine": engine, "engine_args": engine_args, **settings}

    folder = tmp_path_factory.mktemp("graph")
    models = [
        scripted("kimi", folder_of("kimi") if engine == "replay" else REFERENCE_MODELS / KIMI, speech.kimi)
        if HAS_KIMI
        else scripted("qwen", smol_folder(), speech.qwen, family="qwen3", chat_template=TEMPLATE),
        scripted("gpt-oss", gpt_oss_in(tmp_path_factory.mktemp("gpt-oss")), speech.gpt_oss),
    ]
    if engine == "replay":
        models.append({"name": "smol", "source": str(smol_weights()), "engine": "transformers"})
        models += [
            {"name": n, "source": s, "engine": "transformers"} for n, s in (("embedder", MINI_LM), ("ranker", RANKER))
        ]
        if has_reference(REFERENCE_MODELS / QWEN35):
            load_published(QWEN35, source := tmp_path_factory.mktemp("qwen35"))
            models.append(scripted("qwen3.5", source, long_session.qwen35))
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
    """The code under a heading of a page of the docs."""

    def code(heading, page="clients.md"):
        section = (ROOT / "docs" / page).read_text().partition(f"\n## {heading}\n")[2]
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
    def expect(count, replays_output=True, warms_up=False):
        start = len(server.requests())
        yield
        server.wait_for(lambda: sum("prompt_ids" in line for line in server.requests()[start:]) >= count + warms_up, 10)
        lines = server.requests()[start:]
        failed = [line for line in lines if line["status"] not in (101, 200) or "error" in line]
        assert [json.dumps(line)[:300] for line in failed] == []
        ids = [(line["prompt_ids"][0], line["output_ids"][0]) for line in lines if "prompt_ids" in line][warms_up:]
        assert len(ids) == count
        for (prompt, output), (later, _) in pairwise(ids):
            # A client that changes the output still keeps the prompt, up to the marker that opens reasoning.
            before = prompt + output if replays_output else prompt[:-1]
            assert later[: len(before)] == before

    return expect
