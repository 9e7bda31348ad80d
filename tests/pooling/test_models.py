"""Models that embed and rank, with their real weights, beside sentence-transformers."""

import asyncio
import json
import shutil
from contextlib import asynccontextmanager

import cohere
import httpx
import numpy as np
import openai
import pytest

from deployments.contracts.errors import SettingsError
from deployments.model.files import locate, module_files, weights
from tests.support.local import LocalGraph, until
from tests.support.models import E5, MINI_LM, RANKER, load
from tests.support.scripted import scripted_model
from tests.support.server import ROOT

pytestmark = pytest.mark.xdist_group("pooling")

LONG = (ROOT / "docs/architecture.md").read_text()[:6000]
TEXTS = [
    "Why are there two tides a day?",
    "  The MOON pulls the sea.\r\n",
    "",
    "naïve 潮汐 🌊 [SEP] <s>",
    "a",
    LONG[:700],
]


@asynccontextmanager
async def serving(source, **settings):
    graph = LocalGraph(load(source, "transformers", engine_args={"num_threads": 1}), **settings)
    try:
        async with graph:
            yield graph
    finally:
        graph.engine.close()


def copy_of(source, folder):
    location = locate(source, None)
    if source != RANKER:
        module_files(location, "1_Pooling")
    return shutil.copytree(weights(location), folder, dirs_exist_ok=True)


def reference(source):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(source), device="cpu")


async def embedded(graph, **body):
    return np.array([entry["embedding"] for entry in (await graph.post("/v1/embeddings", **body))["data"]])


@pytest.mark.parametrize("source", [MINI_LM, E5])
async def test_embeddings_equal_those_of_sentence_transformers(source, tmp_path):
    expected = (model := reference(copy_of(source, tmp_path))).encode([*TEXTS, LONG])
    async with serving(source) as graph:
        assert await embedded(graph, input=[*TEXTS, LONG], truncate_prompt_tokens=-1) == pytest.approx(
            expected, abs=1e-4
        )
        sdk = graph.openai()
        sdk._strict_response_validation = False  # It asks for base64, which its own type for a vector lacks.
        reply = await sdk.embeddings.create(model="m", input=TEXTS)
        assert np.array([entry.embedding for entry in reply.data]) == pytest.approx(expected[:-1], abs=1e-4)
        token_ids = model.tokenizer(TEXTS)["input_ids"]
        assert reply.usage.prompt_tokens == sum(map(len, token_ids))
        assert await embedded(graph, input=token_ids[0]) == pytest.approx(expected[:1], abs=1e-4)
        assert (await graph.post("/tokenize", prompt=TEXTS[0]))["tokens"] == token_ids[0]
        short = expected[:1, :64] / np.linalg.norm(expected[0, :64])
        assert await embedded(graph, input=TEXTS[0], dimensions=64) == pytest.approx(short, abs=1e-4)


@pytest.mark.parametrize("mode", ["cls", "lasttoken"])
async def test_a_models_files_decide_its_pooling_layers_and_prompts(mode, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling

    modules = [reference(copy_of(MINI_LM, tmp_path / "base"))[0], Pooling(384, pooling_mode=mode), Dense(384, 32)]
    prompts = {"query": "Question: ", "document": "Text: ", "title": "Title: "}
    model = SentenceTransformer(modules=modules, prompts=prompts, default_prompt_name="title", device="cpu")
    model.save(str(tmp_path / "made"), create_model_card=False)
    async with serving(tmp_path / "made") as graph:
        for given, name in ((None, None), ("query", "query"), ("passage", "document"), ("search_query", "query")):
            expected = model.encode(TEXTS, prompt_name=name)
            assert await embedded(graph, input=TEXTS, input_type=given) == pytest.approx(expected, abs=1e-4)
        assert "title" in (await graph.post("/v1/embeddings", 400, input="a", input_type="x"))["error"]["message"]


@pytest.mark.parametrize("has_sigmoid", [False, True])
async def test_scores_equal_those_of_sentence_transformers(has_sigmoid, tmp_path):
    from sentence_transformers import CrossEncoder

    config = json.loads((file := copy_of(RANKER, tmp_path) / "config.json").read_text())
    file.write_text(json.dumps({key: value for key, value in config.items() if not (has_sigmoid and "sbert" in key)}))
    documents = [*filter(None, TEXTS), LONG]
    pairs = [*((TEXTS[0], text) for text in documents), (LONG, "a"), (LONG, LONG[:2000]), (LONG[:2000], LONG)]
    expected = CrossEncoder(str(tmp_path), device="cpu").predict(pairs)
    async with serving(tmp_path) as graph:
        queries, others = map(list, zip(*pairs, strict=True))
        reply = await graph.post("/score", text_1=queries, text_2=others)
        assert [entry["score"] for entry in reply["data"]] == pytest.approx(expected, abs=1e-4)
        best = np.argsort(-expected[: len(documents)])[:3].tolist()
        http = httpx.AsyncClient(transport=httpx.ASGITransport(graph.app))
        options = {"api_key": "none", "base_url": "http://baton", "httpx_client": http}
        for client, given in (
            (cohere.AsyncClientV2, documents),
            (cohere.AsyncClient, [{"text": d} for d in documents]),
        ):
            results = (await client(**options).rerank(model="m", query=TEXTS[0], documents=given, top_n=3)).results
            assert [each.index for each in results] == best
            assert [each.relevance_score for each in results] == pytest.approx(expected[best], abs=1e-4)
        assert results[0].document.text == documents[best[0]]
        limited = await graph.post(
            "/rerank", query="a b c", documents=LONG, max_tokens_per_doc=5, max_tokens_per_query=2
        )
        assert limited["usage"]["total_tokens"] == 5 + 2 + 3


async def test_requests_share_a_pass_survive_a_lost_replica_and_are_charged(sqlite):
    async with serving(MINI_LM, store=sqlite) as graph:
        alone = await embedded(graph, input="tide 0")
        together = await asyncio.gather(*(embedded(graph, input=f"tide {n}") for n in range(32)))
        assert (graph.engine.passes() < 16, together[0] == pytest.approx(alone, abs=1e-5)) == (True, True)
        texts, steps = [f"{LONG[:300]} {n}" for n in range(64)], graph.generator._steps
        running = asyncio.create_task(graph.post("/v1/embeddings", input=texts))
        await until(lambda: graph.generator._steps > steps)
        graph.cut("Generate")
        moved = await running
        assert len(graph.stages["Generate"].calls) == 35
        [used] = (await graph.get("/v1/usage"))["data"]
        assert (used["requests"], used["prompt_tokens"]) == (34, 33 * 4 + moved["usage"]["prompt_tokens"])
        assert np.array([each["embedding"] for each in moved["data"]]) == pytest.approx(
            await embedded(graph, input=texts), abs=1e-5
        )


async def test_a_wrong_task_or_input_is_named():
    async with serving(MINI_LM) as graph:
        for ask in (graph.chat, graph.respond, graph.message, graph.complete):
            assert "cannot generate. It embeds texts, on /v1/embeddings" in (await ask(status=400))["error"]["message"]
        await graph.post("/v2/rerank", 400, query="a", documents=["b"])
        await graph.post("/tokenize", 400, messages=[{"role": "user", "content": "a"}])
        for fields, param in (
            ({"input": ["a", LONG]}, "input[1]"),
            ({"input": "a" + " " * 10**5 + "b"}, "input[0]"),
            ({"input": []}, "input"),
            ({"input": [[]]}, "input[0]"),
            ({"input": ["a", None]}, "input"),
            ({"input": [10**6]}, "input"),
            ({"input": ["a"] * 2049}, "input"),
            ({"input": "a", "dimensions": 385}, "dimensions"),
            ({"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ):
            assert (await graph.post("/v1/embeddings", 400, **fields))["error"]["param"] == param
        assert [card["task"] for card in (await graph.get("/v1/models"))["data"]] == ["embed"]
    with pytest.raises(openai.BadRequestError, match="cannot embed"):
        await LocalGraph(scripted_model()).openai().embeddings.create(model="m", input="a")


def test_a_model_that_baton_cannot_run_is_refused_at_start(tmp_path):
    with pytest.raises(SettingsError, match="replay engine cannot"):
        load(MINI_LM)
    (copy_of(MINI_LM, tmp_path) / "1_Pooling/config.json").write_text('{"pooling_mode_max_tokens": true}')
    with pytest.raises(SettingsError, match="pooling that Baton lacks"):
        load(tmp_path, "transformers")
