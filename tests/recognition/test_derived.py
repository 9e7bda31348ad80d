"""Families that are derived from made-up templates: their parsers, their grammars and their descriptions."""

import json
import random

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.contracts.events import PartDelta
from deployments.families.description import describe, read_description
from deployments.families.spelling import spell_calls
from deployments.postprocess.parser import Parser
from deployments.preprocess.preprocessor import Preprocessor
from serve_app.api.chat.reader import read_chat
from serve_app.recognition.replay import parse_output
from tests.support.formats import FORMATS, load_format
from tests.support.grammars import accepts, random_reply

COUNT = {"type": "integer", "minimum": 0, "maximum": 9}
CLOSED = {
    "type": "object",
    "$defs": {"count": COUNT},
    "properties": {
        "b": {"type": "boolean"},
        "e": {"anyOf": [{"enum": ["x", "y z"]}, {"type": "null"}]},
        "n": {"$ref": "#/$defs/count"},
        "o": {"type": "object", "properties": {"k": COUNT}, "required": ["k"]},
    },
    "required": ["e", "n"],
}
NUMBERS = {"type": "array", "items": {"type": "integer"}}
OPEN = {"properties": {"a": {"type": "string"}, "n": {"type": "integer"}, "o": {"properties": {"k": NUMBERS}}}}
OPEN["properties"]["o"]["type"] = "object"


@pytest.fixture(scope="module", params=FORMATS)
def model(request, tmp_path_factory):
    return load_format(FORMATS[request.param], tmp_path_factory.mktemp("m"))


def prepare(model, schema=OPEN, **fields):
    tools = [{"function": {"name": "f", "parameters": schema}}, {"function": {"name": "a.b-c"}}]
    return Preprocessor(model).prepare(read_chat({"prompt": "Hi", "tools": tools} | fields).request("m"))


def calls_of(parsed):
    return [(call.name, json.loads(call.arguments)) for call in parsed.tool_calls]


def test_the_family_is_derived_and_its_description_is_whole(model):
    assert (model.spec.recognised_by, model.spec.format_problem) == ("chat_template", None)
    assert read_description(json.loads(json.dumps(describe(model.family)))) == model.family


def test_any_arguments_survive(model):
    prompt = prepare(model)
    members = {"a": st.text("ab \n\"'\\{}[]()>`:,=é🌊", max_size=12), "n": st.integers()}

    @settings(max_examples=25)
    @given(st.fixed_dictionaries({}, optional=members | {"o": st.fixed_dictionaries({"k": st.lists(st.integers())})}))
    def check(arguments):
        calls = [("f", arguments), ("a.b-c", {})]
        parsed = parse_output(model, prompt, spell_calls(model.calls, calls), 3, "stop")
        assert (parsed.content, calls_of(parsed)) == (None, calls)

    check()


def test_a_string_streams_and_never_looks_whole_if_it_is_cut(model):
    cut = spell_calls(model.calls, [("f", {"a": "/srv/dXta"})]).partition("Xta")[0]
    assert [call.arguments for call in parse_output(model, prepare(model), cut, 1, "stop").tool_calls] in (
        ['{"a": "/srv/d'],
        [],
    )
    parser = Parser(model.family, prepare(model), None, bytes)
    parser.feed(cut)
    streamed = "".join(event.text for event in parser.take() if isinstance(event, PartDelta))
    assert streamed == ("" if '"name": "{name}"}' in str(model.calls.arguments) else '{"a": "/srv/d')


def test_no_input_raises_and_no_cut_changes_the_result(model):
    chance, family = random.Random(0), model.family
    call = spell_calls(model.calls, [("f", {"a": "x y", "n": 1, "o": {"k": [1]}}), ("a.b-c", {})])
    words = [*family.markers, *family.inner_tokens, *family.joint, *family.answer.openers, *"{}[]()\"',=:\\<\n f"]
    prompts = [prepare(model), prepare(model, tool_choice="required"), prepare(model, tool_choice="none")]
    for _ in range(150):
        pieces = []
        for _ in range(chance.randrange(1, 7)):
            start, end = sorted(chance.choices(range(len(call) + 1), k=2))
            pieces.append(chance.choice([call, call[:end], call[start:], call[start:end], *chance.choices(words, k=4)]))
        case = chance.choice(prompts), "".join(pieces)
        ending = chance.choice(["stop", "length"])
        assert parse_output(model, *case, 1, ending) == parse_output(model, *case, 10_000, ending), case[1]


def test_whatever_the_grammar_allows_parses_and_fits(model):
    forced = prepare(model, CLOSED, tool_choice="required", thinking_token_budget=2)
    for seed in range(4):
        parsed = random_reply(model, forced, seed)
        assert (parsed.finish_reason, (parsed.content or "").strip()) == ("tool_calls", "")
        for name, arguments in calls_of(parsed):
            jsonschema.validate(arguments, CLOSED if name == "f" else {"const": {}})
    form = {"type": "json_schema", "json_schema": {"schema": CLOSED}}
    answer = random_reply(model, prepare(model, tools=None, response_format=form, thinking_token_budget=2), 0)
    jsonschema.validate(json.loads(answer.content), CLOSED)


def test_the_grammar_holds_a_forced_call_to_its_schema(model):
    prompt, right = prepare(model, CLOSED, tool_choice="required"), {"e": "y z", "n": 3, "o": {"k": 1}}
    cases = [right, right | {"n": 10}, right | {"e": "w"}, {"e": "x"}, right | {"o": {"k": 10}}, right | {"p": 1}]
    found = [accepts(model, prompt, spell_calls(model.calls, [("f", arguments)])) for arguments in cases]
    assert found == [True, False, False, False, False, False]
