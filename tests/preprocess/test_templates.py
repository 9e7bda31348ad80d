import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from deployments.contracts.errors import InvalidRequest, SettingsError
from deployments.contracts.request import Conversation, Message, Request, Tool, ToolCall
from deployments.preprocess.preprocessor import Preprocessor
from tests.support.models import KIMI, QWEN, load, reference, variant
from tests.support.published import FAMILIES

TIDE = Tool("get_tide", "Tide times.", {"type": "object", "properties": {"port": {"type": "string"}}})


def render(model, *messages, **fields):
    return Preprocessor(model).render(Conversation(messages=list(messages), **fields))


def in_order(text, *words):
    places = [text.index(word) for word in words]
    return places == sorted(places)


def test_the_family_is_recognised(published):
    name, model = published
    assert model.family.name == FAMILIES[name]


def test_a_plain_conversation_renders_as_in_transformers(published):
    _, model = published
    model = load(model.spec.source.path, chat_template=model.templates["default"])  # For gpt-oss too.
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
    ("name", "fields", "ending", "start"),
    [
        (KIMI, {}, "<think>", "reasoning"),
        (KIMI, {"template_kwargs": {"enable_thinking": False}}, "<think></think>", "content"),
        (KIMI, {"reasoning_effort": "none"}, "<think></think>", "content"),
        (QWEN, {}, "assistant\n", "either"),
        (QWEN, {"template_kwargs": {"thinking": False}}, "</think>\n\n", "content"),
    ],
)
def test_the_thinking_switch(name, fields, ending, start):
    preprocessor = Preprocessor(load(reference(name)))
    conversation = Conversation(messages=[Message("user", "<think>")], **fields)
    assert preprocessor.render(conversation).endswith(ending)
    assert preprocessor.prepare(Request(model="m", inputs=[conversation])).start == start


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
