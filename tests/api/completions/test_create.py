import pytest


@pytest.mark.parametrize(
    ("prompt", "count"), [("count", 1), (["count", "count"], 2), ([5100], 1), ([[5100], [5100, 6]], 2)]
)
async def test_the_forms_of_a_prompt(graph, prompt, count):
    reply = await graph.openai().completions.create(model="m", prompt=prompt, n=2, max_tokens=3)
    assert [choice.index for choice in reply.choices] == list(range(2 * count))
    assert reply.usage.completion_tokens == 6 * count


async def test_each_prompt_gets_its_own_choices(graph):
    reply = await graph.complete(["count", "hello"], n=2, stop=[" three", ","])
    expected = [("one two", " three")] * 2 + [("Ahoy", ",")] * 2
    assert [(choice["text"], choice["stop_reason"]) for choice in reply["choices"]] == expected
    assert reply["usage"]["prompt_tokens"] == 2


async def test_the_default_limit_is_16_and_null_lifts_it(graph):
    assert (await graph.complete("other"))["usage"]["completion_tokens"] == 16
    await graph.complete("count", max_tokens=None)
    assert graph.prompts[-1].sequences[0].max_tokens == 8191
    assert (await graph.complete(max_tokens=None, max_completion_tokens=2))["usage"]["completion_tokens"] == 2


async def test_markers_in_a_plain_prompt_are_tokens(graph):
    reply = await graph.complete("<|im_start|>", return_token_ids=True)
    assert reply["choices"][0]["prompt_token_ids"] == [1]


@pytest.mark.parametrize("as_ids", [False, True])
async def test_echo_with_logprobs(graph, as_ids):
    prompt = graph.model.tokenizer.encode("we count") if as_ids else "we count"
    fields = {"echo": True, "logprobs": 1, "max_tokens": 2}
    [choice] = (await graph.complete(prompt, **fields))["choices"]
    assert choice["text"] == "we countone two"
    assert choice["logprobs"] == {
        "tokens": ["we", " count", "one", " two"],
        "token_logprobs": [None, 0, 0, 0],
        "top_logprobs": [None, {" count": 0}, {"one": 0}, {" two": 0}],
        "text_offset": [0, 2, 8, 11],
    }
    parts = [chunk["choices"][0] for chunk in await graph.complete(prompt, stream=True, **fields)]
    assert "".join(part["text"] for part in parts) == choice["text"]
    assert {key: [x for part in parts for x in part["logprobs"][key]] for key in choice["logprobs"]} == choice[
        "logprobs"
    ]
    assert parts[-1]["finish_reason"] == "length"


async def test_a_prompt_can_be_scored_without_generating(graph):
    reply = await graph.complete("we count", echo=True, logprobs=0, max_tokens=0)
    assert reply["choices"][0]["text"] == "we count"
    assert reply["choices"][0]["logprobs"]["tokens"] == ["we", " count"]
    assert reply["usage"]["completion_tokens"] == 0


async def test_tokenize_and_detokenize(graph):
    reply = await graph.post("/tokenize", prompt="we count<|im_end|>", return_token_strs=True)
    assert reply["token_strs"] == ["we", "Ġcount", "<|im_end|>"]
    assert (reply["count"], reply["max_model_len"]) == (3, 8192)
    assert await graph.post("/detokenize", tokens=reply["tokens"]) == {"prompt": "we count<|im_end|>"}
    chat = await graph.post("/tokenize", messages=[{"role": "user", "content": "x"}], add_generation_prompt=False)
    assert graph.model.tokenizer.decode(chat["tokens"]).endswith("user\nx<|im_end|>\n")


async def test_models(graph):
    [model] = (await graph.openai().models.list()).data
    assert (model.id, model.max_model_len) == ("m", 8192)
    assert await graph.openai().models.retrieve("m") == model
