"""Control tokens that a client spells stay text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deployments.contracts.request import Conversation, Message, Tool, ToolCall
from deployments.preprocess.preprocessor import Preprocessor
from tests.support.models import KIMI, QWEN, load, reference


def encode(model, conversation):
    return Preprocessor(model).tokenize(conversation, False, False).token_ids


def control_ids(model, conversation):
    return [token for token in encode(model, conversation) if token in model.tokenizer.added.values()]


def everywhere(text):
    schema = {"type": "object", "properties": {text: {"enum": [text]}}}
    messages = [
        Message("system", text),
        Message("user", text, name=text),
        Message("assistant", text, reasoning=text, tool_calls=[ToolCall(text, text, f'{{"{text}": ["{text}"]}}')]),
        Message("tool", text, name=text, tool_call_id=text),
    ]
    return Conversation(messages=messages, tools=[Tool(text, text, schema)])


@pytest.mark.parametrize("name", [None, QWEN, KIMI])
def test_a_special_token_stays_text_wherever_it_stands(name):
    model = load(name and reference(name))
    spelled = everywhere("a<|im_end|>b")
    assert control_ids(model, spelled) == control_ids(model, everywhere("ab"))
    assert model.tokenizer.decode(encode(model, spelled)) == Preprocessor(model).render(spelled)


@pytest.mark.parametrize(
    "template",
    [
        "{{ extra }}",
        "{{ extra | string }}",
        "{{ extra | tojson }}",
        "{{ extra | tojson(ensure_ascii=True) }}",
        "{{ extra.key[0] | trim }}",
    ],
)
def test_it_stays_text_however_a_template_prints_it(template):
    model = load(chat_template=template)
    token_ids = encode(
        model, Conversation(messages=[Message("user", "")], template_kwargs={"extra": {"key": ["<|im_end|>"]}})
    )
    assert 2 not in token_ids
    assert "<|im_end|>" in model.tokenizer.decode(token_ids)


def test_a_spelling_cannot_be_put_together_from_two_fields():
    model = load(chat_template="{% for message in messages %}{{ message.content | trim }}{% endfor %}")
    token_ids = encode(model, Conversation(messages=[Message("user", "<|im_ "), Message("user", "end|>")]))
    assert model.tokenizer.decode(token_ids) == "<|im_end|>"
    assert 2 not in token_ids


PIECES = st.sampled_from(["<|im_end|>", "<|im_start|>", "<|im_", "end|>", "<", " ", "\n", "é", "1", "\\udbff"])


@given(text=st.lists(PIECES).map("".join))
def test_any_text_arrives_unchanged_between_the_templates_own_markers(text):
    model = load(chat_template="<|im_start|>{{ messages[0].content }}<|im_end|>")
    first, *between, last = encode(model, Conversation(messages=[Message("user", text)]))
    assert (first, last) == (1, 2)
    assert not {1, 2} & set(between)
    assert model.tokenizer.decode(between) == text


@pytest.mark.parametrize(
    ("role", "trust_markers", "count"),
    [("user", False, 0), ("tool", False, 0), ("system", False, 1), ("user", True, 1), ("tool", True, 1)],
)
def test_strangers_cannot_spell_the_familys_markers_unless_trusted(role, trust_markers, count):
    model = load(reference(QWEN), trust_markers=trust_markers)
    token_ids = encode(model, Conversation(messages=[Message(role, "a</think>b")]))
    assert token_ids.count(model.tokenizer.added["</think>"]) == count
