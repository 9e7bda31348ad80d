"""Forced calls through vLLM, with random weights on real vocabularies: `make test-vllm`."""

import json

import pytest
import xgrammar
from transformers import AutoTokenizer

from deployments.generate.engines.vocabulary_file import write_vocabulary
from tests.support.local import LocalGraph
from tests.support.models import KIMI, QWEN, VLLM_ARGS, load, reference, smol_folder, variant

SCHEMA = {
    "type": "object",
    "properties": {
        "port": {"enum": ["Brest", "Tromsø", "大连"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["port", "days"],
}


def test_the_vocabulary_that_vllm_gets_for_kimi_has_every_tokens_bytes(tmp_path):
    model = load(reference(KIMI))
    write_vocabulary(model, tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=False)
    vocabulary = xgrammar.TokenizerInfo.from_huggingface(theirs, vocab_size=model.tokenizer.size).decoded_vocab
    differing = [token for token, data in enumerate(vocabulary) if data != model.tokenizer.token_bytes(token)]
    assert differing in ([], model.tokenizer.encode("\0"))  # xgrammar cannot hand back the byte 0.


@pytest.mark.vllm
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", [KIMI, QWEN])
async def test_random_weights_return_a_valid_forced_call(name, tmp_path):
    own = load(reference(name))
    config = json.loads((smol_folder() / "config.json").read_bytes())
    config |= {"vocab_size": own.vocabulary_size, "num_hidden_layers": 2, "eos_token_id": None}
    folder = variant(tmp_path, reference(name), config=config)
    graph = LocalGraph(load(folder, "vllm", engine_args=VLLM_ARGS | {"load_format": "dummy"}))
    try:
        reply = await graph.chat(
            tools=[{"function": {"name": "get-tide", "parameters": SCHEMA}}],
            tool_choice={"function": {"name": "get-tide"}},
            thinking_token_budget=5,
            max_tokens=500,
            seed=1,
            n=4,
        )
    finally:
        graph.engine.close()
    for choice in reply["choices"]:
        [call] = choice["message"]["tool_calls"]
        arguments = json.loads(call["function"]["arguments"])
        assert (call["function"]["name"], choice["finish_reason"]) == ("get-tide", "tool_calls")
        assert (arguments["port"] in SCHEMA["properties"]["port"]["enum"], arguments["days"] in range(1, 10)) == (
            True,
            True,
        )
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] <= 4 * (5 + 2)
