"""Baton's own templates and its Tekken tokenizer, against the publishers' encoders. These tests start no engine."""

import importlib
import json
import random
from importlib.resources import files

import pytest
from msgspec.structs import replace

from deployments.generate.engines.vocabulary_file import write_vocabulary
from deployments.preprocess.chat import ChatRenderer
from tests.support.models import load
from tests.support.shipped import deepseek_in, seeded_conversation, tekken_in

pytestmark = pytest.mark.vllm

SEEDS = range(400)
BUNDLED = ["tekken_240718.json", "tekken_240911.json"]
SWITCHES = [{}, {"thinking": True}, {"thinking": False}, {"enable_thinking": True}, {"enable_thinking": False}]
EFFORTS = {
    "deepseek_v32": [],
    "deepseek_v4": ["none", "minimal", "low", "medium", "high", "xhigh", "max"],
    "deepseek_v41": ["none", "low", "high", "xhigh", "max", 1, 63, 100],
}
V32_PARAGRAPHS = ["You have access", "String and", "If the", "<{dsml_token}function_calls>\n...", "<function_results>"]
V32_PARAGRAPHS += ["{thinking_start_token}", "Here are"]


def openai_message(message):
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    optional = {"reasoning": message.reasoning, "tool_calls": calls, "tool_call_id": message.tool_call_id}
    return {"role": message.role, "content": message.content} | {k: v for k, v in optional.items() if v}


def openai_tools(conversation):
    return [
        {"type": "function", "function": {"name": t.name, "description": t.description, "parameters": t.parameters}}
        for t in conversation.tools
    ]


class NoVocabulary:
    def get_added_vocab(self):
        return {}


@pytest.mark.parametrize("model_type", EFFORTS)
def test_deepseek_prompts_are_those_of_vllms_encoder(model_type, tmp_path, monkeypatch):
    from vllm.tokenizers import deepseek_v32_encoding

    # vLLM's Python encoder lacks the blank lines between these paragraphs. Its Rust encoder has them.
    instructions = deepseek_v32_encoding.TOOLS_SYSTEM_TEMPLATE
    for start in V32_PARAGRAPHS:
        instructions = instructions.replace(f"\n{start}", f"\n\n{start}")
    monkeypatch.setattr(deepseek_v32_encoding, "TOOLS_SYSTEM_TEMPLATE", instructions)
    module = importlib.import_module(f"vllm.tokenizers.{model_type}")
    theirs = getattr(module, f"get_{model_type}_tokenizer")(NoVocabulary())
    ours = ChatRenderer(load(deepseek_in(tmp_path, model_type)))
    for seed in SEEDS:
        chance = random.Random(f"options {seed}")
        options = dict(chance.choice(SWITCHES))
        if EFFORTS[model_type] and chance.random() < 0.7:
            options["reasoning_effort"] = chance.choice(EFFORTS[model_type])
        if model_type != "deepseek_v32" and chance.random() < 0.3:
            options["drop_thinking"] = chance.random() < 0.5
        conversation = seeded_conversation(seed, later_system=model_type == "deepseek_v41")
        messages, tools = list(map(openai_message, conversation.messages)), openai_tools(conversation)
        if model_type == "deepseek_v32" and messages[0]["role"] == "system":
            messages[0]["tools"], tools = tools, None  # vLLM would put them before the system text.
        expected = theirs.apply_chat_template(messages, tools, tokenize=False, **options)
        assert ours.render(replace(conversation, template_kwargs=options)) == expected, seed


def bundled(name):
    return json.loads((files("mistral_common") / "data" / name).read_bytes())


@pytest.mark.parametrize("version", [3, 7, 11, 13, 15])
def test_mistral_prompts_have_the_ids_of_mistral_common(version, tmp_path):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    folder = tekken_in(tmp_path, version, bundled(BUNDLED[0]))
    theirs, model = MistralTokenizer.from_file(folder / "tekken.json"), load(folder)
    ours = ChatRenderer(model)
    for seed in SEEDS:
        conversation = seeded_conversation(seed, version > 3, text_with_calls=version > 3, reasoning=version >= 13)
        effort = [None, "none", "high"][seed % 3] if version >= 15 else None
        if seed % 10 == 0:
            conversation.messages[0] = replace(conversation.messages[0], content="Not [INST] but </s> text")
        messages = list(map(openai_message, conversation.messages))
        for message in messages:
            if thought := message.pop("reasoning", None):
                parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": message["content"]}]
                message["content"] = parts
        request = ChatCompletionRequest(messages=messages, tools=openai_tools(conversation), reasoning_effort=effort)
        expected = theirs.encode_chat_completion(request).tokens
        ids = list(ours.encode(replace(conversation, reasoning_effort=effort))[0])
        assert model.tokenizer.decode(ids) == model.tokenizer.decode(expected), seed
        assert ids == expected, seed


@pytest.mark.parametrize("name", BUNDLED)
def test_a_published_tekken_file_gives_the_tokens_of_mistral_common(name, tmp_path):
    from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    (tmp_path / "tekken.json").symlink_to(files("mistral_common") / "data" / name)
    theirs, ours = Tekkenizer.from_file(tmp_path / "tekken.json"), load(tmp_path).tokenizer
    pieces = [theirs.id_to_byte_piece(token, SpecialTokenPolicy.KEEP) for token in range(theirs.n_words)]
    assert [ours.token_bytes(token) for token in range(ours.size)] == pieces
    for seed in SEEDS:
        text = b"".join(random.Random(seed).choices(pieces, k=200)).decode(errors="replace")
        assert ours.encode_literal(text) == theirs.encode(text, bos=False, eos=False), seed


def test_vllm_reads_a_folder_in_mistrals_format_as_baton_does(tmp_path):
    import xgrammar
    from safetensors.numpy import save_file
    from vllm.tokenizers import cached_tokenizer_from_config

    from deployments.contracts.model import Location
    from deployments.generate.engines.vllm.config import engine_args

    folder, written = tmp_path / "model", tmp_path / "vocabulary"
    folder.mkdir()
    written.mkdir()
    params = {"dim": 64, "n_layers": 2, "head_dim": 32, "hidden_dim": 64, "n_heads": 2, "n_kv_heads": 2}
    params |= {"norm_eps": 1e-5, "vocab_size": 131072, "dtype": "bfloat16"}
    (folder / "params.json").write_text(json.dumps(params))
    save_file({}, folder / "consolidated.safetensors")
    model = load(tekken_in(folder, 13, bundled(BUNDLED[1])), engine="vllm")
    write_vocabulary(model, written)
    config = engine_args(model.spec, Location(str(written))).create_model_config()
    assert config.architecture == "MistralForCausalLM"
    assert config.get_and_verify_max_len(None) == model.spec.max_model_len
    vocabulary = xgrammar.TokenizerInfo.from_huggingface(cached_tokenizer_from_config(config)).decoded_vocab
    assert len(vocabulary) == model.tokenizer.size
    differing = [token for token, data in enumerate(vocabulary) if data != model.tokenizer.token_bytes(token)]
    assert differing in ([], model.tokenizer.encode("\0"))  # xgrammar cannot hand back the byte 0.
