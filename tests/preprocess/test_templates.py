import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from deployments.contracts.errors import InvalidRequest, SettingsError
from deployments.contracts.request import Conversation, Message, Request, Tool, ToolCall
from deployments.model.loading import read_templates
from deployments.model.tokenizer import TokenizerConfig
from deployments.preprocess.preprocessor import Preprocessor
from tests.support.models import KIMI, QWEN, load, reference, variant

FAMILIES = {
    "NousResearch--Hermes-3-Llama-3.1-8B": "hermes",
    "Qwen--Qwen2.5-7B-Instruct": "hermes",
    "Qwen--Qwen3-30B-A3B": "qwen3",
    "Qwen--Qwen3-30B-A3B-Thinking-2507": "qwen3",
    "Qwen--Qwen3-4B-Instruct-2507": "hermes",
    "Qwen--Qwen3-Coder-480B-A35B-Instruct": "qwen3_coder",
    "Qwen--Qwen3.5-0.8B": "qwen3_coder",
    "Qwen--Qwen3.5-35B-A3B": "qwen3_coder",
    "deepseek-ai--DeepSeek-R1": "deepseek_r1",
    "deepseek-ai--DeepSeek-R1-Distill-Qwen-14B": "deepseek_r1",
    "deepseek-ai--DeepSeek-V3.1": "deepseek_v31",
    "deepseek-ai--DeepSeek-V3.2": "deepseek_v32",
    "google--gemma-4-31B-it": "gemma4",
    "meta-llama--Llama-3.1-8B-Instruct": "llama3",
    "meta-llama--Llama-3.3-70B-Instruct": "llama3",
    "mistralai--Ministral-3-14B-Reasoning-2512": "mistral",
    "mistralai--Mistral-7B-Instruct-v0.3": "mistral",
    "mistralai--Mistral-Nemo-Instruct-2407": "mistral",
    "mistralai--Mistral-Small-3.2-24B-Instruct-2506": "mistral",
    "moonshotai--Kimi-K2-Instruct": "kimi_k2",
    "moonshotai--Kimi-K2-Thinking": "kimi_k2",
    "moonshotai--Kimi-K2.5": "kimi_k2",
    "openai--gpt-oss-20b": "harmony",
    "zai-org--GLM-4.5": "glm45",
    "zai-org--GLM-4.6": "glm45",
    "zai-org--GLM-4.7-Flash": "glm47",
}
TIDE = Tool("get_tide", "Tide times.", {"type": "object", "properties": {"port": {"type": "string"}}})


def render(model, *messages, **fields):
    return Preprocessor(model).render(Conversation(messages=list(messages), **fields))


@pytest.fixture(scope="module", params=FAMILIES)
def published(request, tmp_path_factory):
    """A publisher's template on SmolLM2's vocabulary, since most of their own are not at hand."""
    source = reference(request.param)
    templates = [{"name": name, "template": text} for name, text in read_templates(source).items()]
    config = TokenizerConfig(source).named | {"chat_template": templates}
    folder = variant(tmp_path_factory.mktemp("model"), tokenizer_config=config, special_tokens_map=None)
    return request.param, load(folder)


def in_order(text, *words):
    places = [text.index(word) for word in words]
    return places == sorted(places)


def test_the_family_is_recognised(published):
    name, model = published
    assert model.family.name == FAMILIES[name]


def test_a_plain_conversation_renders_as_in_transformers(published):
    _, model = published
    turns = [("system", "Be brief."), ("user", "Héllo <b>"), ("assistant", "Hi."), ("user", "Why?")]
    [expected], _ = render_jinja_template(
        [[{"role": role, "content": text} for role, text in turns]],
        chat_template=model.templates["default"],
        add_generation_prompt=True,
        **{"bos_token": "", "eos_token": ""} | model.named_tokens,
    )
    assert render(model, *(Message(*turn) for turn in turns)) == expected


def test_repeated_and_late_messages_stay_in_place(published):
    roles = ["system", "system", "user", "user", "assistant", "system", "user"]
    text = render(published[1], *(Message(role, f"text{index}") for index, role in enumerate(roles)))
    assert in_order(text, *(f"text{index}" for index in range(2, 7)))
    assert in_order(text, "text0", "text1")


@pytest.mark.parametrize("arguments", ['{"port": "Brest"}', '{"port": "Brest'])
def test_tools_calls_and_results_reach_the_model(published, arguments):
    text = render(
        published[1],
        Message("user", "When?"),
        Message("assistant", "", tool_calls=[ToolCall("abc123XYZ", "get_tide", arguments)]),
        Message("tool", "11:40", tool_call_id="abc123XYZ"),
        tools=[TIDE],
    )
    assert in_order(text, "Tide times.", "Brest", "11:40")
    assert "None" not in text


def test_a_template_that_knows_no_tools_gets_them_as_text():
    calls = [ToolCall("a", "get_tide", '{"port": "Brest"}'), ToolCall("b", "get_tide", "{}")]
    text = render(
        load(),
        Message("system", "Be brief."),
        Message("user", "When?"),
        Message("assistant", "Looking.", tool_calls=calls),
        Message("tool", "11:40", tool_call_id="a"),
        Message("tool", "12:10", tool_call_id="b"),
        tools=[TIDE],
    )
    assert text.startswith("<|im_start|>system\nBe brief.\n\nYou can call these functions:\n<tools>\n{")
    assert text.endswith(
        'Looking.\n<tool_call>\n{"name": "get_tide", "arguments": {"port": "Brest"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "get_tide", "arguments": {}}\n</tool_call><|im_end|>\n<|im_start|>user\n'
        "<tool_response>\n11:40\n</tool_response>\n\n<tool_response>\n12:10\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n"
    )


@pytest.mark.parametrize(
    ("name", "fields", "ending", "starts_in_reasoning"),
    [
        (KIMI, {}, "<think>", True),
        (KIMI, {"template_kwargs": {"enable_thinking": False}}, "<think></think>", False),
        (KIMI, {"reasoning_effort": "none"}, "<think></think>", False),
        (QWEN, {}, "assistant\n", False),
        (QWEN, {"template_kwargs": {"thinking": False}}, "</think>\n\n", False),
    ],
)
def test_the_thinking_switch(name, fields, ending, starts_in_reasoning):
    preprocessor = Preprocessor(load(reference(name)))
    conversation = Conversation(messages=[Message("user", "<think>")], **fields)
    assert preprocessor.render(conversation).endswith(ending)
    assert preprocessor.prepare(Request(model="m", inputs=[conversation])).starts_in_reasoning == starts_in_reasoning


def test_an_override_may_be_a_file_and_its_variables_have_defaults(tmp_path):
    file = tmp_path / "own.jinja"
    file.write_bytes(b"\xef\xbb\xbf{{ a }}{{ b }}\r\n{% generation %}{{ messages[0].content }}{% endgeneration %}")
    model = load(chat_template=str(file), chat_template_kwargs={"a": 1, "b": 2})
    assert render(model, Message("user", "x"), template_kwargs={"b": 3}) == "13\nx"


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ raise_exception('No riddles.') }}", "No riddles."),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ 1 // 0 }}", "by zero"),
    ],
)
def test_a_templates_error_is_a_refusal_in_its_words(template, words):
    with pytest.raises(InvalidRequest, match=words):
        render(load(chat_template=template), Message("user", "x"))


def test_a_broken_template_fails_at_start():
    with pytest.raises(SettingsError, match="line 2"):
        load(chat_template="{{ a }}\n{% if %}")


def test_a_model_without_a_template_says_so(tmp_path):
    with pytest.raises(InvalidRequest, match="has no chat template"):
        render(load(variant(tmp_path, tokenizer_config={})), Message("user", "x"))
