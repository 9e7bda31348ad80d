"""`prompt_logprobs` and `bad_words` on real weights, and vLLM's small routes."""

import pytest

from tests.support.local import LocalGraph
from tests.support.models import SMOL, load
from tests.support.scripted import scripted_model
from tests.support.teams import shared_graph, using


async def test_prompt_logprobs_and_bad_words():
    graph = LocalGraph(load(SMOL, "transformers", engine_args={"num_threads": 1}))
    try:
        asked = {"prompt": "The capital of France is", "temperature": 0, "max_tokens": 3}
        [echoed] = (await graph.complete(**asked, echo=True, logprobs=1, prompt_logprobs=3))["choices"]
        [scored] = (await graph.complete(**asked, prompt_logprobs=2, return_token_ids=True))["choices"]
        first, *rows = scored["prompt_logprobs"]
        own = [row[str(token)]["logprob"] for row, token in zip(rows, scored["prompt_token_ids"][1:], strict=True)]
        assert (first, scored["logprobs"], scored["text"][:6]) == (None, None, " Paris")
        assert own == pytest.approx(echoed["logprobs"]["token_logprobs"][1:5], abs=1e-4)
        assert all(sorted(filter(None, (each["rank"] for each in row.values()))) == [1, 2] for row in rows)
        assert max(map(len, echoed["logprobs"]["top_logprobs"][1:])) <= 2
        chat = await graph.chat("Hi", prompt_logprobs=0, max_tokens=1)
        assert [len(row) for row in chat["prompt_logprobs"][1:]] == [1] * (chat["usage"]["prompt_tokens"] - 1)
        await graph.chat(prompt_logprobs=1, stream=True, status=400)

        async def text(*words):
            return (await graph.complete(**asked, bad_words=words))["choices"][0]["text"]

        assert "Paris" not in await text("Paris")
        assert (await text(scored["text"])).startswith(" Paris")
        assert await text(scored["text"]) != scored["text"]
        await graph.complete(bad_words=[" "], status=400)
    finally:
        graph.engine.close()


async def test_ping_needs_no_key_and_adapters_need_a_setting_and_an_admin():
    graph = LocalGraph(scripted_model(), keys=["a=a"])
    assert [await graph.get("/ping"), await graph.post("/ping")] == [{"status": "ok"}] * 2
    graph.http.headers["x-api-key"] = "a"
    assert (await graph.get("/version"))["version"][0].isdigit()
    assert "runtime_adapters" in (await graph.post("/v1/load_lora_adapter", 403))["error"]["message"]
    graph = shared_graph(runtime_adapters=True)
    assert "admin" in (await using(graph, "red").post("/v1/unload_lora_adapter", 403))["error"]["message"]
    refusal = await using(graph, "ops").post("/v1/load_lora_adapter", 400, lora_name="x", lora_path="/x")
    assert "enable_lora" in refusal["error"]["message"]
