import json

import pytest

from deployments.contracts.request import Conversation, Message, Request, ToolCall
from deployments.families.kimi_typescript import typescript
from deployments.preprocess.preprocessor import Preprocessor
from serve_app.api.chat.reader import read_chat
from tests.support.models import KIMI, load, reference


def declared(tools):
    text = Preprocessor(load(reference(KIMI))).render(read_chat({"prompt": "Hi", "tools": tools}).conversation())
    return text.removeprefix("<|im_system|>tool_declare<|im_middle|>").partition("<|im_end|>")[0]


def function(parameters):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


def test_the_publishers_encoder_cases():
    files = sorted((reference(KIMI) / "tools_ts_cases").glob("*.json"))
    assert len(files) == 13
    for file in files:
        tools, expected = json.loads(file.read_bytes()), file.with_suffix(".txt").read_bytes().decode()
        assert typescript(tools) == declared(tools) == expected, file.name


@pytest.mark.parametrize(
    ("parameters", "block"),
    [
        (
            {
                "properties": {"b": {"$ref": "#"}, "a": {"type": "integer", "default": 0, "minimum": 0}},
                "required": ["b"],
            },
            "interface parameters {\n  // minimum: 0\n  // Default: 0\n  a?: number,\n  b: parameters\n}\n"
            "type f = (_: parameters) => any;",
        ),
        (
            {
                "properties": {"a": {"type": "array", "items": {"enum": [1.5, None, "é"], "description": "x\n\ny"}}},
                "additionalProperties": False,
            },
            'type f = (_: {\n  a?: Array<\n    // x\n\n    // y\n    1.5 | None | "é"\n  >,\n'
            "  [k: string]: never\n}) => any;",
        ),
        (
            {"$defs": {"Id": {"type": "string", "description": "An id."}}},
            "// An id.\ninterface Id string\ntype f = (_: {}) => any;",
        ),
    ],
)
def test_the_rarer_rules(parameters, block):
    assert typescript(function(parameters)) == f"# Tools\n\n## functions\nnamespace functions {{\n{block}\n}}\n"


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [{"type": "string"}]},
        {"$ref": "#/$defs/absent"},
        {"type": "string", "enum": [1]},
        {"type": ["strng"]},
        {"type": "array", "items": [{"type": "string"}]},
        {"type": "object", "$defs": {"Unused": True}},
    ],
)
def test_one_unwritable_schema_makes_all_tools_json(schema):
    tools = function({"type": "object", "properties": {"a": schema}})
    assert typescript(function({}) + tools) is None
    assert declared(tools).startswith('[{"function":{"description":"","name":"f","parameters":{"properties":')


def test_foreign_ids_are_rewritten_and_arguments_and_names_are_kept():
    calls = [ToolCall("call_a", "f", '{"a":  1}'), ToolCall("toolu_b", "g.h", "{}")]
    messages = [
        Message("assistant", "", tool_calls=[ToolCall("functions.f:4", "f", "{}")]),
        Message("tool", "zero", tool_call_id="functions.f:4"),
        Message("assistant", "", tool_calls=calls),
        Message("tool", "two", tool_call_id="toolu_b", name="g.h"),
        Message("tool", "one", tool_call_id="call_a"),
        Message("assistant", "", tool_calls=calls[:1]),
        Message("tool", "three", tool_call_id="call_a"),
    ]
    preprocessor = Preprocessor(load(reference(KIMI)))
    text = preprocessor.render(Conversation(messages=messages))
    assert '<|tool_call_begin|>functions.f:5<|tool_call_argument_begin|>{"a":  1}<|tool_call_end|>' in text
    assert "<|im_system|>g.h<|im_middle|>## Return of functions.g.h:6\ntwo" in text
    assert all(f"Return of functions.f:{result}" in text for result in ("4\nzero", "5\none", "7\nthree"))
    assert preprocessor.prepare(Request(model="m", inputs=[Conversation(messages=messages)])).past_calls == 8
