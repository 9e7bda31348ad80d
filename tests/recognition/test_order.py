"""Which candidate a model gets, and what is said when none fits."""

import pytest

from deployments.contracts.errors import SettingsError
from deployments.contracts.request import Conversation, Message, Tool, ToolCall
from deployments.families import FAMILIES
from deployments.families.base import Reasoning
from deployments.families.calls import Envelope, PythonArguments, TaggedArguments
from deployments.families.description import describe, read_description
from deployments.preprocess.preprocessor import Preprocessor
from serve_app.build.resolve import examine
from serve_app.settings.application import ModelSettings, read_settings
from tests.support.formats import FORMATS, UNREADABLE, Format, format_folder, load_format
from tests.support.local import LocalGraph
from tests.support.metrics import total
from tests.support.models import load, variant

HERMES = Format(
    '<tool_call>\n{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}\n</tool_call>',
    between="\n",
    thinking="",
)
THINKING = {"reasoning_content": {"open": "<muse>", "close": "</muse>"}}


def examined(folder, **settings):
    return examine(ModelSettings(source=str(folder), **settings), "replay")


def test_a_built_in_family_is_used_if_it_passes(tmp_path):
    spec = load_format(HERMES, tmp_path).spec
    assert (spec.family, spec.recognised_by, spec.description) == ("hermes", "built_in", None)


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        (HERMES._replace(call=FORMATS["tags"].call.replace("<use", "<tool_call><use")), "comes back as text"),
        (HERMES._replace(thinking=FORMATS["tags"].thinking), "comes back as text"),
        (HERMES._replace(answer="{{ m.content.split('</thought>')[-1] }}"), "template's reasoning"),
        (HERMES._replace(call=HERMES.call.replace('"arguments"', '"input"')), "grammar refuses"),
    ],
    ids=["calls", "reasoning", "stripped reasoning", "grammar"],
)
def test_a_built_in_family_whose_clues_match_is_passed_over_if_it_fails(tmp_path, form, reason):
    found = examined(format_folder(form, tmp_path))
    assert (found.model.spec.recognised_by, found.is_proven) == ("chat_template", True)
    assert reason in found.rejected["the built-in family hermes"]


def test_reasoning_that_only_the_prompt_opens(tmp_path):
    form = FORMATS["array"]._replace(thinking="", answer="{{ m.content.split('[REPLY]')[-1] }}")
    template = form.template.replace("<|from|>assistant{% endif -%}", "<|from|>assistant My steps: {% endif -%}")
    assert load_format(form, tmp_path, chat_template=template).family.reasoning == Reasoning("My steps:", "[REPLY]")


def test_harmonys_syntax_does_not_bring_gpt_osss_vocabulary(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt_oss", "eos_token_id": 200002}')
    assert load(tmp_path).library.name == "Harmony"
    (own := tmp_path / "own").mkdir()
    model = load(variant(own), family="harmony")
    assert (model.library, model.tokenizer.size) == (None, load().tokenizer.size)


@pytest.mark.parametrize(
    ("name", "calls", "form"),
    [
        ("array", {"open": "<acts>", "close": "</acts>", "content": "json", "transform_each": True}, Envelope),
        ("python", {"open": ["<|acts|>"], "close": "<|/acts|>", "content": "python-call-list"}, PythonArguments),
        (
            "tags",
            {
                "open_pattern": r'\s*<use tool="(?P<name>[^"]+)">',
                "close": "</use>",
                "repeats": True,
                "content": "xml-inline",
                "content_args": {"tag_pattern": r'<arg name="(?P<key>\w+)">(?P<value>.*?)</arg>'},
            },
            TaggedArguments,
        ),
    ],
)
def test_a_response_template_comes_before_derivation(tmp_path, name, calls, form):
    found = examined(
        format_folder(FORMATS[name], tmp_path, response_template={"fields": THINKING | {"tool_calls": calls}})
    )
    assert (found.model.spec.recognised_by, type(found.model.calls.arguments)) == ("response_template", form)
    assert "response_template" in found.sources["calls"]


@pytest.mark.parametrize(
    "template",
    [
        {"fields": {"tool_calls": {"open": "<other>", "close": "</other>", "content": "json"}}},
        {"fields": {"tool_calls": {"open_pattern": "(", "content": "json"}}},
        {"fields": {"tool_calls": {"open": "<acts>", "content": "kv-lines"}}},
        "text",
    ],
)
def test_a_response_template_that_does_not_fit_is_passed_over(tmp_path, template):
    found = examined(format_folder(FORMATS["array"], tmp_path, response_template=template))
    assert (found.model.spec.recognised_by, list(found.rejected)) == ("chat_template", ["the response_template"])


def test_if_nothing_fits_the_templates_own_tools_are_not_used(tmp_path):
    found = examined(format_folder(UNREADABLE, tmp_path))
    spec = found.model.spec
    assert (spec.family, spec.recognised_by, found.is_proven) == ("plain", "fallback", False)
    assert "do not stand between tags" in spec.format_problem
    messages = [Message("user", "Hi"), Message("assistant", "", tool_calls=[ToolCall("c", "f", "{}")])]
    prompt = Preprocessor(found.model).render(Conversation(messages=messages, tools=[Tool("f", "", {})]))
    assert (prompt.count("<tool_call>"), prompt.count('"description"'), "<act>" in prompt) == (2, 1, False)
    assert found.model.family.reasoning == Reasoning("<muse>", "</muse>")


def test_the_operators_description_comes_first_and_must_pass(tmp_path):
    folder = format_folder(HERMES, tmp_path)
    own = describe(FAMILIES["hermes"]) | {"name": "mine"}
    spec = load(folder, family=own).spec
    assert (spec.family, spec.recognised_by, spec.format_problem) == ("mine", "setting", None)
    with pytest.raises(SettingsError, match=r"`family` is wrong.*comes back as text"):
        load(folder, family=describe(FAMILIES["gemma4"]))
    assert "gemma4 does not fit" in load(folder, family="gemma4").spec.format_problem


@pytest.mark.parametrize("name", FAMILIES)
def test_a_built_in_family_can_be_described(name):
    family = read_description(describe(FAMILIES[name]))
    assert (family.calls, family.markers) == (FAMILIES[name].calls, FAMILIES[name].markers)
    assert family.tool_variables is FAMILIES[name].tool_variables


@pytest.mark.parametrize(
    ("family", "words"),
    [
        ({}, "`calls` is missing"),
        ({"calls": {"opening": ["<a>"], "closng": []}}, "`calls.closng` is none of opening"),
        ({"calls": {"opening": "<a>"}}, "`calls.opening` is wrong"),
        ({"calls": {"opening": [], "arguments": {"form": "xml"}}}, "must be one of json"),
        ({"calls": {"opening": [], "arguments": {"form": "bare", "quote": ""}}}, "must be a marker"),
        ({"calls": {"opening": ["a" * 257]}}, "at most 256"),
        ({"calls": {"opening": []}, "layout": "messages"}, "`joint` must begin"),
        ({"calls": {"opening": []}, "tool_variables": "os:system"}, "must name the built-in family"),
        ("calls: [\n", "not valid YAML"),
        ("- a\n- b\n", "must be a YAML mapping"),
        ("#" * 70_000 + "\n", "at most 65,536 bytes"),
        ("absent.yaml", "absent.yaml cannot be read"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_description_is_refused_by_its_field(family, words):
    with pytest.raises(SettingsError, match=words):
        read_settings({"models": [{"source": "m", "family": family}]})


def test_a_description_may_be_a_file_with_a_bom_crlf_and_nulls(tmp_path):
    (file := tmp_path / "family.yaml").write_bytes(
        "\ufeffreasoning: null\r\ntail:\r\ncalls: {opening: [<é>]}\r\n".encode()
    )
    assert ModelSettings(source="m", family=str(file)).family == {"name": "custom", "calls": {"opening": ("<é>",)}}


@pytest.mark.parametrize(("form", "source"), [(FORMATS["python"], "chat_template"), (UNREADABLE, "fallback")])
async def test_the_server_says_how_a_model_was_recognised(tmp_path, form, source):
    graph = LocalGraph(load_format(form, tmp_path))
    card = (await graph.http.get("/v1/models/m")).json()["format"]
    assert (card["recognised_by"], card["problem"] is not None) == (source, form is UNREADABLE)
    page = (await graph.http.get("/metrics")).text
    assert total(page, "baton_format_problem", model="m", recognised_by=source) == (form is UNREADABLE)
