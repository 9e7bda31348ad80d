"""Fields and parts that clients learned from other servers."""

import pytest

from serve_app.api.chat.reader import read_chat
from tests.support.local import LocalGraph
from tests.support.models import load

SWITCH = "{{ messages[0].content }} {{ enable_thinking }}"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"thinking": {"type": "disabled"}}, {"enable_thinking": False}),
        ({"enable_thinking": True}, {"enable_thinking": True}),
        ({"thinking": False, "chat_template_kwargs": {"thinking": True}}, {"thinking": True}),
        ({"thinking": None, "verbosity": "low"}, {}),
    ],
)
def test_the_publishers_thinking_switches(fields, expected):
    assert read_chat({"prompt": "Hi"} | fields).conversation().template_kwargs == expected


@pytest.mark.parametrize(
    ("field", "value", "kind"),
    [
        ("guided_json", {"type": "integer"}, "json_schema"),
        ("guided_regex", "a+", "regex"),
        ("guided_choice", ["a"], "choice"),
    ],
)
def test_vllms_former_fields_constrain_the_answer(field, value, kind):
    form = read_chat({"prompt": "Hi", field: value}).constraints().format
    assert (form.kind, form.value) == (kind, value)


def test_an_assistants_parts_may_hold_reasoning_and_calls():
    parts = [
        {"type": "thinking", "thinking": "First."},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Second."}]},
        {"type": "text", "text": "Opening."},
        {"type": "tool_call", "id": "c", "name": "read"},
    ]
    [message] = read_chat({"messages": [{"role": "assistant", "content": parts}]}).messages
    assert (message.reasoning, message.content) == ("First.\nSecond.", "Opening.")


@pytest.mark.parametrize(
    ("fields", "switch"),
    [
        ({"max_tokens": 1023}, "False"),
        ({"max_tokens": 1024}, ""),
        ({"max_tokens": 64, "thinking": {"type": "adaptive"}}, "True"),
        ({"max_tokens": 64, "output_config": {"effort": "high"}}, "True"),
    ],
)
async def test_a_short_message_gets_no_reasoning_that_it_did_not_ask_for(fields, switch):
    graph = LocalGraph(load(chat_template=SWITCH))
    await graph.message("Hi", **fields)
    assert graph.last_prompt() == f"Hi {switch}"


async def test_verbosity_is_a_hint():
    assert (await LocalGraph(load()).respond(text={"verbosity": "low"}))["text"]["verbosity"] == "low"
