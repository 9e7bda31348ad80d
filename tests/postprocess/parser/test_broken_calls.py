"""A call that the model broke is mended where its meaning is sure, and never looks whole where it is not."""

import pytest

from serve_app.cli.parse import Case

SCHEMA = {"type": "object", "properties": {"p": {"type": "string"}, "n": {"type": "integer"}}}
TOOLS = {"tools": [{"function": {"name": "ls", "parameters": SCHEMA}}]}
GLM, QWEN = "<tool_call>ls<arg_key>p</arg_key><arg_value>", "<tool_call>\n<function=ls>\n<parameter=p>\n"
DSML, GEMMA = '<｜DSML｜invoke name="ls">\n<｜DSML｜parameter name="p" string="true">', '<|tool_call>call:ls{p:<|"|>'


def parse(family, output):
    case = Case(family=family, output=output, request=TOOLS)
    parsed = case.parse([output])
    assert case.parse(output) == parsed
    return parsed.content, [call.arguments for call in parsed.tool_calls]


@pytest.mark.parametrize(
    ("family", "output", "arguments"),
    [
        ("glm47", GLM + "/srv/da", '{"p": "/srv/da'),
        ("qwen3_coder", QWEN + "/srv/da", '{"p": "/srv/da'),
        ("deepseek_v32", DSML + "/srv/da", '{"p": "/srv/da'),
        ("gemma4", GEMMA + "/srv/da", '{"p": "/srv/da'),
        ("glm47", GLM.replace(">p<", ">n<") + "12", '{"n": "12'),
        ("glm47", GLM + "a</arg_value><arg_key>n", '{"p": "a"'),
        ("glm47", GLM + "a</tool_call> and", '{"p": "a</tool_call> and'),
    ],
)
def test_a_value_that_never_closed_leaves_the_json_open(family, output, arguments):
    assert parse(family, output) == (None, [arguments])


@pytest.mark.parametrize(
    ("family", "opening", "closing"),
    [
        ("glm47", GLM, "</tool_call>"),
        ("glm45", GLM, "\n</tool_call>\n"),
        ("qwen3_coder", QWEN, "\n</function>\n</tool_call>\n"),
        ("deepseek_v32", DSML, "\n</｜DSML｜invoke>\n"),
        ("gemma4", GEMMA, "<tool_call|>"),
    ],
)
def test_a_calls_closer_ends_an_unclosed_value(family, opening, closing):
    assert parse(family, f"{opening}a{closing}{opening}b{closing}") == (None, ['{"p": "a"}', '{"p": "b"}'])


def test_a_closer_that_a_closed_value_quotes_stays_in_it():
    quoted = "</tool_call><tool_call>" * 2
    assert parse("glm47", f"{GLM}{quoted}</arg_value></tool_call>") == (None, [f'{{"p": "{quoted}"}}'])


def test_missing_brackets_are_supplied_at_the_closer():
    assert parse("gemma4", GEMMA + 'a<|"|>,o:[1<tool_call|>') == (None, ['{"p": "a", "o": [1]}'])


@pytest.mark.parametrize(
    ("family", "output"),
    [
        ("gemma4", "<|tool_call>oops<tool_call|>"),
        ("glm47", "<tool_call><arg_key>p</arg_key><arg_value>a</arg_value></tool_call>"),
        ("hermes", "<tool_call>oops</tool_call>"),
        ("mistral", "[TOOL_CALLS]oops\nSorry."),
    ],
)
def test_what_fails_as_a_call_comes_back_whole(family, output):
    assert parse(family, output) == (output, [])


def test_llamas_tag_begins_a_call_after_a_sentence():
    assert parse("llama3", 'So. <|python_tag|>{"name": "ls", "parameters": {"p": "a"}}') == ("So.", ['{"p": "a"}'])
    assert parse("llama3", '<|python_tag|>{"name": "ls"}') == (None, ["{}"])
    assert parse("llama3", "<|python_tag|>print(1)") == ("print(1)", [])
