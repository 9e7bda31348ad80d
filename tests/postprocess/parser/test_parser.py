"""The parser alone, on text in which markers are spelled out."""

import json
import random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.contracts.events import PartDelta
from deployments.contracts.prompt import Prompt
from deployments.contracts.request import Tool
from deployments.families import FAMILIES
from deployments.families.description import describe
from deployments.families.spelling import spell_calls
from deployments.families.value_types import ValueSchema
from deployments.postprocess.parser import Parser
from serve_app.cli.parse import Case
from serve_app.settings.family import family_setting
from tests.support.cases import OUTPUTS, check_parse
from tests.support.server import ROOT

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}, "n": {"type": "integer"}, "o": {"type": "object"}}}
TOOLS = {"tools": [{"function": {"name": name, "parameters": SCHEMA}} for name in ("f", "a.b-c")]}
NAMED = TOOLS | {"tool_choice": {"type": "function", "function": {"name": "f"}}}
JSON = {"response_format": {"type": "json_object"}}
KIMI_CALL = "<|tool_calls_section_begin|><|tool_call_begin|>{}<|tool_call_argument_begin|>{{}}<|tool_call_end|>"


def cuts(text, chance):
    start = 0
    while start < len(text):
        size = chance.choice([1, 2, 3, 5, 8, 40])
        yield text[start : start + size]
        start += size


def parse(family, output, request=TOOLS, **fields):
    case = Case(family=family, output=output, request=request, **fields)
    parsed = case.parse([output])
    assert case.parse(output) == parsed
    return parsed.reasoning, parsed.content, [(call.name, call.arguments) for call in parsed.tool_calls]


@pytest.mark.parametrize("case", OUTPUTS, ids=lambda case: case["id"])
def test_output_cases(case):
    parser, output = Case(**case), case["output"]
    whole = parser.parse([output])
    check_parse(case, msgspec.to_builtins(whole))
    assert parser.parse(output) == whole
    for seed in range(8):
        assert parser.parse(cuts(output, random.Random(seed))) == whole


@pytest.mark.parametrize(
    ("family", "output", "content"),
    [
        ("hermes", "Use <tool_call> to call.", "Use <tool_call> to call."),
        ("hermes", '<tool_call>{"arguments": {}}', '<tool_call>{"arguments": {}}'),
        ("hermes", "Write `</tool_call>` last.", "Write `</tool_call>` last."),
        ("glm47", "<tool_call>not a name at all\nsorry", "<tool_call>not a name at all\nsorry"),
        ("llama3", '{"name": "sloop", "parameters": {}}', '{"name": "sloop", "parameters": {}}'),
        ("llama3", '  {"port": "Cork"} it is ', '  {"port": "Cork"} it is '),
        ("mistral", "[TOOL_CALLS][1, 2]", "[TOOL_CALLS][1, 2]"),
        ("harmony", "<|channel|>commentary to=python<|message|>1 + 1<|call|>", "1 + 1"),
    ],
)
def test_what_is_no_call_comes_back_as_text(family, output, content):
    assert parse(family, output) == (None, content, [])


@pytest.mark.parametrize(
    ("family", "output", "name", "arguments"),
    [
        ("hermes", '<tool_call>{"arguments": {"n": 1}, "name": "f"}</tool_call>', "f", '{"n": 1}'),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"n\\": 1}"}</tool_call>', "f", '{"n": 1}'),
        ("hermes", '<tool_call>{"name": "f", "arguments": null}', "f", "{}"),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "x\ny"}</tool_call>', "f", '{"a": "x\\ny"}'),
        ("hermes", '<tool_call>{"name": "other", "arguments": {}}</tool_call>', "other", "{}"),
        ("qwen3_coder", '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>', "f", "{}"),
        ("kimi_k2", KIMI_CALL.format(" functions.a.b-c:7 "), "a.b-c", "{}"),
        ("kimi_k2", '<|func_start|>functions.f:0<|func_start|> {"n":1} <|func_end|>', "f", '{"n":1}'),
        ("mistral", '[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "abc123XYZ"}]', "f", "{}"),
        ("hermes", '<tool_call>{"name": "f", "args": {"n": 1}}</tool_call>', "f", '{"n": 1}'),
        ("hermes", '<tool_call>{"name": "f", "a": "x", "n": 1}</tool_call>', "f", '{"a": "x", "n": 1}'),
        ("kimi_k2", KIMI_CALL.format("f").replace("{}", '```json\n{"n": 1}\n```'), "f", '{"n": 1}'),
        ("kimi_k2", KIMI_CALL.format("f").replace("{}", '"{\\"n\\": 1}"'), "f", '{"n": 1}'),
        ("deepseek_v32", '<｜DSML｜invoke name="f">\n{"n": 1}\n</｜DSML｜invoke>', "f", '{"n": 1}'),
        ("deepseek_v32", '<｜DSML｜invoke name="f"><｜DSML｜parameter name="n">1</｜DSML｜parameter>', "f", '{"n": 1}'),
        (
            "qwen3_coder",
            "<function=f><parameter=a>\nx\n</function>\ny\n</parameter>",
            "f",
            '{"a": "x\\n</function>\\ny"}',
        ),
        ("gemma4", '<|tool_call>call:f{dc:title:<|"|>x<|"|>,a:b:1}<tool_call|>', "f", '{"dc:title": "x", "a:b": 1}'),
        ("gemma4", '<|tool_call>call:f{"a": "x, y"}<tool_call|>', "f", '{"a": "x, y"}'),
        ("mistral", "[TOOL_CALLS]f[CALL_ID]abc123XYZ[ARGS]{}", "f", "{}"),
        ("harmony", " to=functions.f<|channel|>commentary json<|message|>{}", "f", "{}"),
        (
            "gemma4",
            '<|tool_call>call:f{a:<|"|>{"x<|"|>, o:{k:[1,None]}}<tool_call|>',
            "f",
            '{"a": "{\\"x", "o": {"k": [1, null]}}',
        ),
    ],
)
def test_variations_of_a_call(family, output, name, arguments):
    assert parse(family, output) == (None, None, [(name, arguments)])


@pytest.mark.parametrize(
    ("output", "request_", "expected"),
    [
        ('{"a": 1} is one way.</think>{"b": 2}', JSON, ('{"a": 1} is one way.', '{"b": 2}', [])),
        ('[plan] "first</think>[1]', JSON, ('[plan] "first', "[1]", [])),
        ("```json\n[1]\n```", JSON, (None, "[1]", [])),
        ("Hm.</think>```\n12\n```", JSON, ("Hm.", "12", [])),
        ('{"a": 1}', {}, ('{"a": 1}', None, [])),
        ('{"name": "Bob"}', NAMED, (None, None, [("f", '{"name": "Bob"}')])),
        ('{"name": "f", "arguments": {"n": 1}}', NAMED, (None, None, [("f", '{"n": 1}')])),
    ],
)
def test_json_at_the_start_of_open_reasoning(output, request_, expected):
    assert parse("kimi_k2", output, request_, starts_in_reasoning=True) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_a_json_answer_loses_its_fence_and_what_follows(family):
    assert parse(family, '```json\n[{"a": "]"}]\n```\nMore?', JSON) == (None, '[{"a": "]"}]', [])


@pytest.mark.parametrize("before", ["1. ```bash\n   ls\n   ```", "```\nnever closed", "````\n```\n````", "Use ``` so."])
def test_a_call_after_a_fence_is_real(before):
    arguments = '{"a": "\\n```"}'
    output = before + '\n<tool_call>{"name": "f", "arguments": ' + arguments + "}</tool_call>"
    assert parse("hermes", output) == (None, before, [("f", arguments)])


def test_only_framing_whitespace_is_dropped():
    output = '<think>\n a\n\nb \n</think>\n\n  code\n\n<tool_call>{"name": "f"}</tool_call>\n'
    assert parse("qwen3", output) == (" a\n\nb ", "  code", [("f", "{}")])


def test_kimis_calls_continue_the_count():
    call = {"id": "call_x", "function": {"name": "f"}}
    request = TOOLS | {"messages": [{"role": "assistant", "tool_calls": [call, call]}]}
    output = KIMI_CALL.format("functions.f:0")
    assert Case(family="kimi_k2", output=output, request=request).parse([output]).tool_calls[0].id == "functions.f:2"


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/count"}, "3", 3),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "3", "3"),
        ({"oneOf": [{"type": "boolean"}, {"$ref": "#/$defs/count"}]}, " 3\n", 3),
        ({"enum": ["1", "b"]}, " 1 ", "1"),
        ({"type": "integer"}, "true", "true"),
        ({"type": "integer"}, "2.0", 2),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"$ref": "#/$defs/a%20b/anyOf/0"}, "204", "204"),
        ({"$ref": "#/properties/key"}, "[1]", [1]),
    ],
)
def test_the_schema_types_a_value(schema, text, value):
    definitions = {"count": {"type": "integer"}, "a b": {"anyOf": [{"type": "string"}, {"type": "null"}]}}
    parameters = {"properties": {"key": schema}, "$defs": definitions}
    assert ValueSchema(parameters).member("key").allowed().json(text) == json.dumps(value)


def spelled(family, arguments):
    return spell_calls(FAMILIES[family].calls, [("f", arguments), ("a.b-c", {})])


@pytest.mark.parametrize("family", FAMILIES)
def test_arguments_stream_before_the_call_ends(family):
    prompt = Prompt(model="m", sequences=[], tools=[Tool("f", "", SCHEMA)], start="content")
    parser = Parser(FAMILIES[family], prompt, None, bytes)
    parser.feed(spelled(family, {"a": "first words, last words"}).partition(", last")[0])
    assert "".join(event.text for event in parser.take() if isinstance(event, PartDelta)) == '{"a": "first words'


TEXTS = st.text('ab \n"\\{}[]<>`:,é🌊', max_size=12)
VALUES = st.recursive(st.none() | st.booleans() | st.integers() | TEXTS, lambda inner: st.lists(inner, max_size=3))


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=40)
@given(
    arguments=st.fixed_dictionaries(
        {}, optional={"a": TEXTS, "n": st.integers(), "o": st.fixed_dictionaries({"k": VALUES})}
    )
)
def test_any_arguments_survive(family, arguments):
    _, content, calls = parse(family, spelled(family, arguments))
    assert (content, [(name, json.loads(text)) for name, text in calls]) == (None, [("f", arguments), ("a.b-c", {})])


@pytest.mark.parametrize("family", FAMILIES)
def test_no_input_raises_and_no_cut_changes_the_result(family):
    chance = random.Random(family)
    table, call = FAMILIES[family], spelled(family, {"a": "x y", "n": 1, "o": {"k": [1]}})
    words = [
        *table.markers,
        *'{}[]",:\\;`<\n ',
        "```",
        "json",
        "f",
        "END",
        "analysis",
        " to=functions.f",
        "é",
        '{"a": 1}',
    ]
    requests = [{}, JSON, TOOLS, NAMED, TOOLS | JSON, TOOLS | {"tool_choice": "required", "parallel_tool_calls": False}]
    for _ in range(400):
        pieces = []
        for _ in range(chance.randrange(1, 9)):
            start, end = sorted(chance.choices(range(len(call) + 1), k=2))
            pieces.append(chance.choice([call, call[:end], call[start:], call[start:end], *chance.choices(words, k=6)]))
        case = Case(
            family=family,
            output="".join(pieces),
            request=chance.choice(requests) | {"stop": chance.choice([None, ["END", "\n\n"]])},
            starts_in_reasoning=chance.random() < 0.3,
            ended=chance.choice(["eos", "length"]),
        )
        whole = case.parse([case.output])
        assert case.parse(case.output) == whole, case
        assert case.parse(cuts(case.output, chance)) == whole, case


def test_the_manuals_example_description_is_its_example_family():
    page, module = (ROOT / "docs" / "families.md").read_text(), {}
    exec(page.split("```python")[1].split("```")[0], module)
    assert family_setting(page.split("```yaml")[1].split("```")[0]) == describe(module["FAMILY"])


def test_the_manuals_example_family_parses_its_own_sample(monkeypatch):
    module = {}
    exec((ROOT / "docs" / "families.md").read_text().split("```python")[1].split("```")[0], module)
    monkeypatch.setitem(FAMILIES, "harbour", module["FAMILY"])
    assert parse("harbour", module["__doc__"].split("\n")[2]) == ("THOUGHT", None, [("f", '{"a": "x"}')])
