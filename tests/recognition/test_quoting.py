"""Text that only looks like a derived family's syntax stays text."""

import pytest

from deployments.preprocess.preprocessor import Preprocessor
from serve_app.api.chat.reader import read_chat
from serve_app.recognition.replay import parse_output
from tests.support.formats import FORMATS, Format, load_format
from tests.support.grammars import accepts

SCHEMA = {"properties": {"a": {"type": "string"}, "n": {"type": "integer"}, "z": {"type": ["string", "null"]}}}
UNESCAPED = '{{ name }}({% for k, v in arguments.items() %}{{ k }}="{{ v }}"{{ ", " * (not loop.last) }}{% endfor %})'
FORMS = FORMATS | {
    "unescaped": Format(UNESCAPED, "[", ", ", "]"),
    "fence": Format('```json\n{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}\n```', between="\n"),
    "section": FORMATS["tags"]._replace(before="<|acts|>", after="<|/acts|>"),
}


def prepared(name, folder):
    model = load_format(FORMS[name], folder)
    request = {"prompt": "Hi", "tools": [{"function": {"name": "f", "parameters": SCHEMA}}]}
    return model, Preprocessor(model).prepare(read_chat(request).request("m"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("section", 'The <use tool="f"> tag starts a call, as <use tool="g"></use> would.'),
        ("fence", 'Here:\n```json\n{"name": "my-app", "version": "1"}\n```'),
        ("prose", "Action: none is needed."),
        ("framed_answer", "End it with </say> and stop."),
    ],
)
def test_prose_is_no_call(tmp_path, name, text):
    model, prompt = prepared(name, tmp_path)
    parsed = parse_output(model, prompt, text, 1, "stop")
    assert (parsed.content, parsed.tool_calls, accepts(model, prompt, text)) == (text, [], True)


def test_an_answer_loses_the_whitespace_of_its_frame(tmp_path):
    model, prompt = prepared("framed_answer", tmp_path)
    prompt.tools = []
    assert parse_output(model, prompt, "<say>\nHello\n</say>\n", 1, "stop").content == "Hello"


@pytest.mark.parametrize(
    ("name", "output", "arguments"),
    [
        (
            "unescaped",
            '[f(a="g("y", "x") + 1", n="2"), f(z="None")]',
            [r'{"a": "g(\"y\", \"x\") + 1", "n": 2}', '{"z": null}'],
        ),
        ("python_lines", '<acts>f(a="/da)</acts><acts>f(a="y")</acts>', ['{"a": "/da)', '{"a": "y"}']),
        ("python_lines", '<acts>f(a="</acts><acts>")</acts>', ['{"a": "</acts><acts>"}']),
        ("bare", "<|act|>f{a:<|q|><|/act|><|act|>f{}<|q|>}<|/act|>", ['{"a": "<|/act|><|act|>f{}"}']),
    ],
)
def test_a_string_ends_where_the_model_meant(tmp_path, name, output, arguments):
    parsed = parse_output(*prepared(name, tmp_path), output, 1, "stop")
    assert (parsed.content, [call.arguments for call in parsed.tool_calls]) == (None, arguments)


def test_a_template_that_escapes_values_fails_the_proof(tmp_path):
    form = FORMATS["tags"]._replace(call=FORMATS["tags"].call.replace("raw(v)", "raw(v) | replace('&', '&amp;')"))
    assert load_format(form, tmp_path).spec.recognised_by == "fallback"
