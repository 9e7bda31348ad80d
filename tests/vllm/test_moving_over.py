"""What a team brings along from `vllm serve`: its flags, its routes, its adapters and its pooling models."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest

from serve_app.cli import vllm_command
from serve_app.discovery import adapters
from tests.support.local import LocalGraph, MemoryKeyValueStore
from tests.support.models import MINI_LM, RANKER, SMOL, load
from tests.support.server import ROOT
from tests.support.vllm import EXACT, started, write_adapter

pytestmark = pytest.mark.vllm


def test_every_flag_and_route_of_vllm_is_decided():
    import vllm
    from vllm.entrypoints.common.cli_args import FrontendArgs

    engine, front_end = ({field.name for field in dataclasses.fields(c)} for c in (vllm.AsyncEngineArgs, FrontendArgs))
    assert engine == vllm_command.engine_arguments().keys()
    known = {*vllm_command.NOTED, *vllm_command.TRANSLATED, "host", "port", "chat_template"}
    assert [name for name in front_end - known if not vllm_command.counterpart(name)] == []
    source = "".join(file.read_text() for file in (Path(vllm.__file__).parent / "entrypoints").rglob("*.py"))
    routes = set(re.findall(r'@\w+\.(?:get|post|delete|put|api_route|websocket)\(\s*"(/[^"]+)"', source))
    page = (ROOT / "docs/from-vllm.md").read_text()
    assert len(routes) > 50
    assert sorted(route for route in routes if f"`{route}`" not in page) == []


async def test_an_adapter_is_loaded_replaced_and_unloaded_for_every_ingress(tmp_path, monkeypatch):
    monkeypatch.setattr(adapters, "FOLLOW_S", 0.05)
    model = load(SMOL, "vllm", engine_args=EXACT | {"enable_lora": True, "max_lora_rank": 8})
    folders = {rank: tmp_path / str(rank) for rank in (4, 8, 16)}
    paths = {rank: folder.mkdir() or write_adapter(folder, rank) for rank, folder in folders.items()}
    async with started(model) as engine:
        settings = {"engine": engine, "runtime_adapters": True, "kv_store": MemoryKeyValueStore()}
        async with LocalGraph(model, **settings) as graph, LocalGraph(model, **settings) as other:

            async def change(route, **body):
                return (
                    await graph.http.post(f"/v1/{route}_lora_adapter", json={"lora_name": "pirate"} | body)
                ).status_code

            async def said(name, **fields):
                reply = await other.complete(
                    "The capital of France is", model=name, temperature=0, max_tokens=6, **fields
                )
                return reply["choices"][0]

            assert [await change("load", lora_path=path) for path in (paths[16], "/none", paths[4], paths[4])] == [
                400,
                400,
                200,
                400,
            ]
            texts = [(await said(name))["text"] for name in ("m", "pirate")]
            assert await change("load", lora_path=paths[8], load_inplace=True) == 200
            assert len({*texts, (await said("pirate"))["text"]}) == 3
            assert [await change("unload") for _ in range(2)] == [200, 404]
            await other.complete(model="pirate", status=404)

            choice = await said("m", bad_words=["Paris"], prompt_logprobs=2)
            assert ("Paris" in texts[0], "Paris" in choice["text"], len(choice["prompt_logprobs"])) == (True, False, 5)


@pytest.mark.parametrize("source", [MINI_LM, RANKER])
async def test_a_model_runs_on_the_pooling_runner(source):
    """The simulated GPU makes the values up from the tokens, so this checks that each comes back to its input."""
    model, texts = load(source, "vllm", engine_args={"enforce_eager": True}), ["ebb", "and flow " * 50, "ebb"]
    async with started(model) as engine:
        graph = LocalGraph(model, engine=engine)
        if source == MINI_LM:
            assert engine._llm.model_config.pooler_config.seq_pooling_type == "MEAN"
            values = [each["embedding"] for each in (await graph.post("/v1/embeddings", input=texts))["data"]]
            assert (np.shape(values), np.linalg.norm(values[0])) == ((3, 384), pytest.approx(1))
        else:
            values = [each["score"] for each in (await graph.post("/score", queries="tide", documents=texts))["data"]]
        assert values[0] == pytest.approx(values[2], abs=1e-2) != values[1]
