"""Every family's grammars in vLLM's grammar engine. The weights are random, so only a grammar can make a call."""

import json

import jsonschema
import pytest
import pytest_asyncio
import xgrammar
from transformers import AutoTokenizer

from deployments.families import FAMILIES
from deployments.generate.engines.vocabulary_file import write_vocabulary
from tests.support.formats import FORMATS
from tests.support.local import LocalGraph
from tests.support.models import GPT_OSS, KIMI, QWEN, load, reference, variant
from tests.support.published import with_markers
from tests.support.vllm import RANDOM_WEIGHTS, started, two_layers

SCHEMA = {
    "type": "object",
    "properties": {
        "port": {"enum": ["Brest", "Tromsø", "大连"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["port", "days"],
    "additionalProperties": False,
}
INLINE = [name for name, family in FAMILIES.items() if family.layout == "inline"]
DERIVED = ["other_keys", "python", "bare", "nested_tags", "typed_tags_of_several_tokens", "messages"]
BUDGET = 5


def test_the_vocabulary_that_vllm_gets_for_kimi_has_every_tokens_bytes(tmp_path):
    model = load(reference(KIMI))
    write_vocabulary(model, tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=False)
    vocabulary = xgrammar.TokenizerInfo.from_huggingface(theirs, vocab_size=model.tokenizer.size).decoded_vocab
    differing = [token for token, data in enumerate(vocabulary) if data != model.tokenizer.token_bytes(token)]
    assert differing in ([], model.tokenizer.encode("\0"))  # xgrammar cannot hand back the byte 0.


async def check_calls_and_json(graph):
    limits = {"thinking_token_budget": BUDGET, "max_tokens": 500, "seed": 1, "n": 4}
    tools = [{"function": {"name": "get-tide", "parameters": SCHEMA}}]
    reply = await graph.chat(tools=tools, tool_choice={"function": {"name": "get-tide"}}, **limits)
    for choice in reply["choices"]:
        [call] = choice["message"]["tool_calls"]
        assert (call["function"]["name"], choice["finish_reason"]) == ("get-tide", "tool_calls")
        jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)
    # The markers around the reasoning count too, and can be several tokens each.
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] <= 4 * (BUDGET + 10)

    reply = await graph.chat(response_format={"type": "json_schema", "json_schema": {"schema": SCHEMA}}, **limits)
    for choice in reply["choices"]:
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)


@pytest.mark.vllm
@pytest.mark.asyncio(loop_scope="class")
class TestOnOneVocabularyWithAllMarkers:
    @pytest_asyncio.fixture(scope="class", loop_scope="class")
    @classmethod
    async def shared(cls, tmp_path_factory):
        more = [token for name in DERIVED for token in FORMATS[name].added]
        marked = with_markers(tmp_path_factory.mktemp("marked"), *INLINE, more=more)
        folder = variant(tmp_path_factory.mktemp("model"), marked, config=two_layers(load(marked).tokenizer.size))
        # As a team that comes from `vllm serve` may have left them.
        left_over = {"reasoning_parser": "deepseek_r1", "structured_outputs_config": {"backend": "guidance"}}
        async with started(load(folder, "vllm", engine_args=RANDOM_WEIGHTS | left_over)) as engine:
            yield folder, engine

    @pytest.mark.parametrize("family", INLINE)
    async def test_a_familys_grammars_hold(self, shared, family):
        folder, engine = shared
        await check_calls_and_json(LocalGraph(load(folder, "vllm", family=family), engine=engine))

    @pytest.mark.parametrize("name", DERIVED)
    async def test_a_derived_familys_grammars_hold(self, shared, name):
        folder, engine = shared
        model = load(folder, "vllm", chat_template=FORMATS[name].template)
        assert model.spec.recognised_by == "chat_template"
        await check_calls_and_json(LocalGraph(model, engine=engine))


@pytest.mark.vllm
@pytest.mark.parametrize("name", [KIMI, QWEN, GPT_OSS])
async def test_grammars_hold_on_a_real_vocabulary(name, tmp_path):
    own = load(reference(name))
    config = two_layers(own.vocabulary_size)
    if name == GPT_OSS:  # Its own architecture, for which vLLM changes settings.
        config = own.config.root | {"num_hidden_layers": 2, "layer_types": own.config.root["layer_types"][:2]}
        del config["quantization_config"]
    model = load(variant(tmp_path, reference(name), config=config), "vllm", engine_args=RANDOM_WEIGHTS)
    async with started(model) as engine:
        await check_calls_and_json(LocalGraph(model, engine=engine))
