import openai_harmony as harmony
import pytest

from deployments.contracts.errors import InvalidRequest
from deployments.generate.stop_tokens import end_token_ids
from deployments.preprocess.preprocessor import Preprocessor
from serve_app.api.chat.reader import read_chat
from tests.support.grammars import accepts
from tests.support.models import gpt_oss_in, load

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [{"function": {"name": name, "description": "Tides.", "parameters": SCHEMA}} for name in ("f", "g")]
CALL = {"id": "c", "function": {"name": "f", "arguments": '{"port": "Cork"}'}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load(gpt_oss_in(tmp_path_factory.mktemp("gpt-oss")))


def prepare(model, **request):
    return Preprocessor(model).prepare(read_chat({"prompt": "Hi"} | request).request("m"))


def rendered(model, **request):
    return model.tokenizer.decode(prepare(model, **request).sequences[0].prompt_ids)


def test_its_stop_tokens(model):
    assert sorted(end_token_ids(model)) == [199999, 200002, 200012]


def test_a_tool_loop_equals_the_librarys_rendering(model):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi <|end|>"},
        {"role": "assistant", "content": "Hello.", "reasoning": "Old."},
        {"role": "user", "content": "When?"},
        {"role": "assistant", "content": "Looking.", "reasoning": "Current.", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "11:40"},
    ]
    role, new = harmony.Role, harmony.Message.from_role_and_content
    tools = [harmony.ToolDescription.new(name, "Tides.", SCHEMA) for name in ("f", "g")]
    call = new(role.ASSISTANT, '{"port": "Cork"}').with_channel("commentary").with_recipient("functions.f")
    result = harmony.Message.from_author_and_content(harmony.Author.new(role.TOOL, "functions.f"), "11:40")
    expected = [
        new(role.SYSTEM, harmony.SystemContent.new().with_reasoning_effort(harmony.ReasoningEffort.HIGH)),
        new(role.DEVELOPER, harmony.DeveloperContent.new().with_instructions("Be brief.").with_function_tools(tools)),
        new(role.USER, "Hi <|end|>"),
        new(role.ASSISTANT, "Hello.").with_channel("final"),
        new(role.USER, "When?"),
        new(role.ASSISTANT, "Current.").with_channel("analysis"),
        new(role.ASSISTANT, "Looking.").with_channel("commentary"),
        call.with_content_type("<|constrain|>json"),
        result.with_channel("commentary").with_recipient("assistant"),
    ]
    conversation = harmony.Conversation.from_messages(expected)
    token_ids = prepare(model, messages=messages, tools=TOOLS, reasoning_effort="high").sequences[0].prompt_ids
    assert token_ids == model.tokenizer.encoding.render_conversation_for_completion(conversation, role.ASSISTANT)


def test_what_was_rendered_before_changes_no_prompt(model):
    def loop(name):
        call = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": name, "arguments": "{}"}}]}
        return [{"role": "user", "name": name, "content": "When?"}, call, {"role": "tool", "tool_call_id": "c"}]

    requests = [
        {"messages": loop("f"), "tools": TOOLS},
        {"messages": loop("g"), "tools": TOOLS},
        {"messages": loop("g"), "tools": TOOLS[1:]},
        {"messages": loop("g"), "tools": TOOLS, "reasoning_effort": "high"},
        {"messages": [{"role": "system", "content": "Be brief."}, *loop("g")], "tools": TOOLS},
    ]
    used = Preprocessor(model)
    for request in requests * 2:
        assert used.prepare(read_chat(request).request("m")).sequences == prepare(model, **request).sequences


def test_a_spelled_marker_stays_text_in_every_field(model):
    def ends(text):
        call = {"id": "c", "function": {"name": text, "arguments": f'{{"a": "{text}"}}'}}
        messages = [
            {"role": "system", "content": text},
            {"role": "user", "content": text, "name": text},
            {"role": "assistant", "content": text, "reasoning": text, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": text},
        ]
        prompt = prepare(model, messages=messages, tools=[{"function": {"name": text, "description": text}}])
        return [token for token in prompt.sequences[0].prompt_ids if token in model.tokenizer.special_ids]

    assert ends("a<|end|>") == ends("a")


@pytest.mark.parametrize(
    ("request_", "text"),
    [
        ({}, "Reasoning: medium"),
        ({"reasoning_effort": "minimal"}, "Reasoning: low"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "Reasoning: low"),
        ({"chat_template_kwargs": {"current_date": "2031-04-09"}}, "Current date: 2031-04-09"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "tide", "schema": {}}}}, "## tide\n\n{}"),
    ],
)
def test_the_settings_reach_the_prompt(model, request_, text):
    assert text in rendered(model, **request_)


def test_what_the_library_cannot_render_is_a_refusal(model):
    with pytest.raises(InvalidRequest, match="cannot render"):
        prepare(model, tools=[{"function": {"name": "f", "parameters": {"maximum": 10**400}}}])


def test_an_open_turn(model):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]
    assert rendered(model, messages=messages, continue_final_message=True).endswith("<|channel|>final<|message|>Well,")


@pytest.mark.parametrize(
    ("choice", "allowed"),
    [("auto", "answer f g"), ("none", "answer"), ("required", "f g"), ({"function": {"name": "g"}}, "g")],
)
def test_every_tool_choice(model, choice, allowed):
    endings = {
        "answer": "<|channel|>final<|message|>Noon.",
        "f": '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"port": "Cork"}',
        "g": " to=functions.g<|channel|>commentary json<|message|>{}",
    }
    prompt = prepare(model, tools=TOOLS, tool_choice=choice)
    for before in ("", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"):
        assert [name for name, text in endings.items() if accepts(model, prompt, before + text)] == allowed.split()
