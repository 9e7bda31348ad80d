"""DeepSeek's and Mistral's models, with the files that they are published with."""

import json

import pytest
from msgspec.structs import replace

from deployments.contracts.errors import InvalidRequest, SettingsError
from deployments.contracts.request import Conversation, Message, Tool, ToolCall
from deployments.generate.engines.vocabulary_file import needs_vocabulary_file
from deployments.generate.stop_tokens import end_token_ids
from deployments.model.config import ModelConfig
from deployments.model.files import locate
from deployments.model.loading import load_model
from deployments.model.templates import read_templates, template_file
from deployments.preprocess.chat import ChatRenderer
from deployments.preprocess.template import Template
from tests.support.local import LocalGraph
from tests.support.models import load
from tests.support.shipped import deepseek_in, seeded_conversation, small_tekken, tekken_in

KINDS = ["deepseek_v32", "deepseek_v4", "deepseek_v41", 3, 7, 11, 13, 15]
CALL = ToolCall("abcdefghi", "f", '{"a":"é","n":[1]}')
HISTORY = [
    Message("system", "S"),
    Message("user", "U1"),
    Message("assistant", "A", reasoning="R1"),
    Message("user", "U2"),
    Message("assistant", "", reasoning="R2", tool_calls=[CALL]),
    Message("tool", "T", tool_call_id=CALL.id),
]
TOOL = Tool("f", "F", {})

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
TURNS = f"S<｜User｜>U1<｜Assistant｜></think>A{EOS}<｜User｜>U2<｜Assistant｜><think>R2</think>\n\n"
INVOKE = """<｜DSML｜invoke name="f">
<｜DSML｜parameter name="a" string="true">é</｜DSML｜parameter>
<｜DSML｜parameter name="n" string="false">[1]</｜DSML｜parameter>
</｜DSML｜invoke>"""
RESULT = f"{EOS}<｜User｜><tool_result>T</tool_result><｜Assistant｜><think>"
DEEPSEEK = {
    "deepseek_v32": f"{BOS}{TURNS}<｜DSML｜function_calls>\n{INVOKE}\n</｜DSML｜function_calls>{EOS}"
    "\n\n<function_results>\n<result>T</result>\n</function_results>\n\n<think>",
    # Without tools, V4 counts a result as a user's message, before which reasoning is dropped.
    "deepseek_v4": f"{BOS}{TURNS.replace('<think>R2', '')}"
    f"<｜DSML｜tool_calls>\n{INVOKE}\n</｜DSML｜tool_calls>{RESULT}",
    "deepseek_v41": f"{BOS}<｜System｜>Reasoning Effort: 50 (range 1-100, the higher the value, the more thorough the "
    f"reasoning)\n\n{TURNS}<｜DSML｜ calls>\n{INVOKE.replace('DSML｜', 'DSML｜ ')}\n</｜DSML｜ calls>{RESULT}",
}

TOOLS = (
    '[AVAILABLE_TOOLS][{"type": "function", "function": {"name": "f", "description": "F", "parameters": {}}}]'
    "[/AVAILABLE_TOOLS]"
)
SYSTEM, ARGUMENTS = "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT]", '{"a": "é", "n": [1]}'
LISTED = f'[TOOL_CALLS][{{"name": "f", "arguments": {ARGUMENTS}, "id": "abcdefghi"}}]</s>'
WITH_ID = "[TOOL_RESULTS]abcdefghi[TOOL_CONTENT]T[/TOOL_RESULTS]"
THOUGHTFUL = (
    "[INST]U1[/INST][THINK]R1[/THINK]A</s>[INST]U2[/INST]"
    f"[THINK]R2[/THINK][TOOL_CALLS]f[ARGS]{ARGUMENTS}</s>[TOOL_RESULTS]T[/TOOL_RESULTS]"
)
MISTRAL = {
    3: f"<s>[INST]U1[/INST]A</s>{TOOLS}[INST]S\n\nU2[/INST]{LISTED}"
    '[TOOL_RESULTS]{"content": "T", "call_id": "abcdefghi"}[/TOOL_RESULTS]',
    7: f"{SYSTEM}[INST]U1[/INST]A</s>{TOOLS}[INST]U2[/INST]{LISTED}{WITH_ID}",
    11: f"{SYSTEM}[INST]U1[/INST]A</s>{TOOLS}[INST]U2[/INST]"
    f"[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{ARGUMENTS}</s>{WITH_ID}",
    13: f"{SYSTEM}{TOOLS}{THOUGHTFUL}",
    15: f'{SYSTEM}{TOOLS}[MODEL_SETTINGS]{{"reasoning_effort": "none"}}[/MODEL_SETTINGS]{THOUGHTFUL}',
}


def published(folder, kind):
    return deepseek_in(folder, kind) if isinstance(kind, str) else tekken_in(folder, kind)


def render(folder, messages=HISTORY, **fields):
    return ChatRenderer(load(folder)).render(Conversation(messages=messages, **fields))


@pytest.mark.parametrize("kind", KINDS)
def test_a_family_is_proven_on_batons_template(kind, tmp_path):
    spec = load(published(tmp_path, kind)).spec
    family = "mistral" if isinstance(kind, int) else kind if kind == "deepseek_v32" else "derived"
    assert (spec.family, spec.format_problem) == (family, None)


@pytest.mark.parametrize("model_type", DEEPSEEK)
def test_deepseek_gets_batons_template(model_type, tmp_path):
    assert render(deepseek_in(tmp_path, model_type), reasoning_effort="low") == DEEPSEEK[model_type]
    assert template_file(tmp_path) == f"Baton's own, for {model_type}"


@pytest.mark.parametrize("model_type", DEEPSEEK)
def test_deepseek_declares_tools_after_the_system_text(model_type, tmp_path):
    prompt = render(deepseek_in(tmp_path, model_type), HISTORY[:2], tools=[TOOL], reasoning_effort="none")
    assert "S\n\n## Tools\n\nYou have access" in prompt
    assert '\n{"name": "f", "description": "F", "parameters": {}}\n' in prompt
    assert prompt.endswith("\n<｜User｜>U1<｜Assistant｜></think>")


@pytest.mark.parametrize("version", MISTRAL)
def test_mistral_gets_the_template_of_its_version(version, tmp_path):
    assert render(tekken_in(tmp_path, version), tools=[TOOL]) == MISTRAL[version]
    assert template_file(tmp_path) == f"Baton's own, for Tekken v{version}"


@pytest.mark.parametrize("version", MISTRAL)
async def test_mistrals_calls_are_parsed_in_the_syntax_of_its_version(version, tmp_path):
    reply = "[TOOL_CALLS]" + MISTRAL[version].split("[TOOL_CALLS]")[1].split("</s>")[0]
    (tmp_path / "script").write_text(json.dumps({"when": "hello", "output": reply}) + "\n")
    graph = LocalGraph(load(tekken_in(tmp_path, version), engine_args={"script": str(tmp_path / "script")}))
    answer = await graph.chat(tools=[{"function": {"name": "f"}}])
    [call] = answer["choices"][0]["message"]["tool_calls"]
    assert (call["function"]["name"], call["function"]["arguments"]) == ("f", ARGUMENTS)


@pytest.mark.parametrize("kind", ["deepseek_v4", 13])
def test_a_published_template_wins(kind, tmp_path):
    (published(tmp_path, kind) / "chat_template.jinja").write_text("theirs")
    assert (template_file(tmp_path), read_templates(tmp_path)) == ("chat_template.jinja", {"default": "theirs"})


def test_another_model_without_a_template_gets_none(tmp_path):
    assert (template_file(deepseek_in(tmp_path, "deepseek_v3")), read_templates(tmp_path)) == (None, {})


@pytest.mark.parametrize("kind", KINDS)
def test_an_untidy_history_keeps_all_its_text_and_can_be_continued(kind, tmp_path):
    roles = ["system", "system", "assistant", "user", "user", "system", "assistant", "assistant", "user"]
    messages = [Message(role, f"text{index}") for index, role in enumerate(roles)]
    messages += [Message("assistant", ""), HISTORY[4], Message("user", "text9"), Message("assistant", "Well,\n")]
    prompt = render(published(tmp_path, kind), messages, ending="open_turn")
    assert [prompt.count(f"text{index}") for index in range(10)] == [1] * 10
    assert prompt.endswith("Well,\n")


@pytest.mark.parametrize(("kind", "effort"), [("deepseek_v41", "huge"), ("deepseek_v41", 101), (15, "huge")])
def test_an_unknown_effort_is_refused(kind, effort, tmp_path):
    with pytest.raises(InvalidRequest, match=f"reasoning_effort must be none.*high.*not {json.dumps(effort)}"):
        render(published(tmp_path, kind), template_kwargs={"reasoning_effort": effort})


@pytest.mark.parametrize("variables", [{"thinking": True}, {"reasoning_effort": "low"}, {"reasoning_effort": "max"}])
def test_mistral_gets_an_effort_that_it_knows(variables, tmp_path):
    assert '{"reasoning_effort": "high"}' in render(tekken_in(tmp_path, 15), template_kwargs=variables)


@pytest.mark.parametrize("kind", KINDS)
def test_each_turn_has_the_ids_of_a_whole_rendering(kind, tmp_path):
    renderer = ChatRenderer(load(published(tmp_path, kind)))
    for seed in range(20):
        whole, state = replace(seeded_conversation(seed), template_kwargs={"thinking": seed % 2 == 0}), None
        for end in range(1, len(whole.messages) + 1):
            conversation = replace(whole, messages=whole.messages[:end])
            extended = renderer.extend(conversation, state)
            assert extended.token_ids == renderer.encode(conversation)[0]
            state = extended.state


@pytest.mark.parametrize("kind", KINDS)
def test_a_tool_loop_does_not_render_its_history_again(kind, tmp_path):
    template = Template(read_templates(published(tmp_path, kind))["default"], {})
    call = {"id": CALL.id, "function": {"name": "f", "arguments": {}}}
    step = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "T", "tool_call_id": CALL.id}]
    messages = [{"role": "user", "content": "U"}, *step * 20]
    variables = {"tools": [{"function": {"name": "f"}}], "thinking": True, "add_generation_prompt": True}
    last = template.extend(variables | {"messages": messages}, None)
    new = template.extend(variables | {"messages": messages + step}, last)
    assert sum(a is b for a, b in zip(last.parts, new.parts, strict=False)) >= len(messages) - 1


def test_tekken_ids_follow_the_special_tokens(tmp_path):
    model = load(tekken_in(tmp_path, 3))
    tokenizer = model.tokenizer
    assert tokenizer.with_special_tokens(tokenizer.encode("[INST]abc<SPECIAL_20>")) == [1, 3, 356, 199, 20]
    assert tokenizer.encode("<SPECIAL_3>") == [100 + byte for byte in b"<SPECIAL_3>"]
    assert tokenizer.encode_literal("</s>") == [100 + byte for byte in b"</s>"]
    assert [tokenizer.token_bytes(token) for token in (2, 356, 357)] == [b"</s>", b"ab", b""]
    assert (model.named_tokens, end_token_ids(model)) == ({"bos_token": "<s>", "eos_token": "</s>"}, [2])


@pytest.mark.parametrize("length", [24_998, 399_998])
def test_a_long_text_is_not_cut_inside_a_special_token(length, tmp_path):
    assert load(tekken_in(tmp_path, 3)).tokenizer.encode("x" * length + "[/INST]")[-2:] == [100 + ord("x"), 4]


def special(*tokens):
    return [{"rank": rank, "token_str": spelling} for rank, spelling in tokens]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"config": {}}, "missing required field `pattern`"),
        ({"config": small_tekken()["config"] | {"version": "v13", "pattern": "("}}, "parenthesis"),
        ({"special_tokens": None}, "v13 must list its special_tokens"),
        ({"special_tokens": special((1, "<s>"))}, "lack </s>"),
        ({"special_tokens": special((1, "<s>"), (1, "</s>"))}, "a rank of its own"),
        ({"special_tokens": special((1, "<s>"), (100, "</s>"))}, "below 100"),
        ({"vocab": small_tekken()["vocab"][:-2]}, "257 different tokens"),
        ({"vocab": [{"rank": 0, "token_bytes": "eHl6"}, *small_tekken()["vocab"][1:]]}, "every byte"),
    ],
)
def test_a_broken_tekken_file_is_named_with_its_fault(changes, cause, tmp_path):
    with pytest.raises(SettingsError, match=rf"tekken\.json is not a Tekken vocabulary: .*{cause}"):
        load(tekken_in(tmp_path, 13, **changes))


def test_an_unknown_tekken_version_needs_a_template(tmp_path):
    with pytest.raises(SettingsError, match=r"version v99.*setting `chat_template`"):
        load(tekken_in(tmp_path, 99))
    assert load(tmp_path, chat_template="{{ bos_token }}").tokenizer.files == ("tekken.json",)


@pytest.mark.parametrize(
    ("params", "config", "overrides", "length"),
    [
        ({"max_position_embeddings": 262144}, None, {}, 262144),
        ({"max_position_embeddings": 262144, "max_seq_len": 4096}, None, {}, 4096),
        ({"dim": 8, "max_position_embeddings": None}, None, {}, 128000),
        ({"max_position_embeddings": 4096}, None, {"max_position_embeddings": 8192}, 8192),
        ({"dim": 8}, {"max_position_embeddings": 262144}, {}, 262144),
        ({"max_position_embeddings": 4096}, {"max_position_embeddings": 8192}, {}, 4096),
    ],
)
def test_the_context_length_with_params_json(params, config, overrides, length, tmp_path):
    (tmp_path / "params.json").write_text(json.dumps(params))
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    assert ModelConfig(tmp_path, {"hf_overrides": overrides}).context_length() == length


def test_the_transformers_engine_still_needs_config_json(tmp_path):
    (tekken_in(tmp_path, 13) / "params.json").write_text('{"dim": 8}')
    with pytest.raises(SettingsError, match=r"has no config\.json"):
        load(tmp_path, engine="transformers")


def test_vllm_reads_tekken_json_itself_only_in_mistrals_mode(tmp_path):
    model = load(tekken_in(tmp_path, 13))
    spec = replace(model.spec, engine_args={"tokenizer_mode": "mistral"})
    assert (needs_vocabulary_file(model), needs_vocabulary_file(load_model(spec))) == (True, False)


def test_mistrals_files_are_downloaded(tmp_path, monkeypatch):
    def download(repository, allow_patterns, **_):
        asked.extend(allow_patterns)
        return tmp_path

    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    locate("harbour/model", None)
    assert {"tekken.json", "params.json"} <= set(asked)
