import json

import jsonschema
import pytest

from deployments.contracts.errors import InvalidRequest
from deployments.families import FAMILIES
from deployments.families.spelling import spell_calls
from deployments.generate.grammar import cache
from deployments.generate.grammar.builder import build_grammar
from deployments.preprocess.preprocessor import Preprocessor
from deployments.runtime.memory import DEFAULT_CACHE_MIB, limit_caches
from serve_app.api.chat.reader import read_chat
from tests.support.grammars import accepts, random_reply
from tests.support.models import load
from tests.support.published import with_markers

SCHEMA = {
    "type": "object",
    "properties": {
        "n": {"type": "integer", "minimum": 0, "maximum": 9},
        "e": {"enum": ["x", "1"]},
        "b": {"type": "boolean"},
    },
    "required": ["n", "e"],
}
TOOLS = {"tools": [{"function": {"name": "f", "parameters": SCHEMA}}, {"function": {"name": "g"}}]}
NAMED = {"tool_choice": {"type": "function", "function": {"name": "g"}}}
ONLY_F = {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [TOOLS["tools"][0]]}}}
JSON = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
F = '<tool_call>\n{"name": "f", "arguments": {"n": 1, "e": "x"}}\n</tool_call>'
G = '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>'
THOUGHT = "<think>one two three</think>\n\n"


def prepare(model, request, start="either"):
    prompt = Preprocessor(model).prepare(read_chat({"prompt": "Hi"} | request).request("m"))
    prompt.start = start
    return prompt


@pytest.fixture(scope="module", params=["tokens", "text"])
def qwen3(request, tmp_path_factory):
    """With its markers as tokens, and as ordinary text."""
    return load(
        with_markers(tmp_path_factory.mktemp("m"), "qwen3") if request.param == "tokens" else None, family="qwen3"
    )


@pytest.mark.parametrize(
    ("request_", "good", "bad"),
    [
        (
            TOOLS,
            ["", "Hi {", THOUGHT + "So. " + F + "\n" + G + " Done."],
            [F.replace("1", "10"), G.replace('"g"', '"h"')],
        ),
        (TOOLS | {"parallel_tool_calls": False}, [F], [F + "\n" + G]),
        (TOOLS | {"tool_choice": "none"}, [THOUGHT + "Hi"], [G]),
        (TOOLS | {"tool_choice": "required"}, [F + "\n" + G, THOUGHT + G, "<think>a" + G], ["", THOUGHT, "Hi" + G]),
        (TOOLS | NAMED, [THOUGHT + G], [F, G + "\n" + G]),
        (TOOLS | ONLY_F, ["Hi", F], [G]),
        (JSON, ['{"n": 1, "e": "x"}', THOUGHT + '{"n":1,"e":"1"}'], ['{"n": 1}', "Hi", THOUGHT]),
        (JSON | TOOLS, ['{"n": 1, "e": "x"}', THOUGHT + G], ["Hi"]),
        ({"response_format": {"type": "json_object"}}, ['{"a": [1]}'], ["[1]", "{" + " " * 50 + "}"]),
        ({"structured_outputs": {"regex": "a+"}}, ["aa", THOUGHT + "a"], ["b"]),
        ({"structured_outputs": {"choice": ["ebb", "flood"]}}, [THOUGHT + "flood"], ["eb"]),
        ({"structured_outputs": {"grammar": 'root ::= "a" | "b"'}}, ["b"], ["c"]),
        ({"structured_outputs": {"grammar": 'start: "a" | "b"'}}, ["b"], ["c"]),
        ({"structured_outputs": {"json": json.dumps({"type": "boolean"})}}, ["true"], ["1"]),
        (
            {
                "response_format": {
                    "type": "structural_tag",
                    "triggers": ["<a"],
                    "structures": [{"begin": "<a>", "schema": {"type": "integer"}, "end": "</a>"}],
                }
            },
            ["so <a>1</a>"],
            ["so <a>x</a>"],
        ),
        (
            {"thinking_token_budget": 4},
            ["Hi", "<think>one</think> and so on and on"],
            ["<think>" + "one two " * 4 + "</think>"],
        ),
        (TOOLS | {"thinking_token_budget": 4}, ["<think>one</think>So." + G], ["<think>" + "one two " * 4]),
    ],
)
def test_what_a_grammar_allows(qwen3, request_, good, bad):
    prompt = prepare(qwen3, request_)
    assert {text: accepts(qwen3, prompt, text) for text in good + bad} == {text: text in good for text in good + bad}


def properties(required=(), **schemas):
    return {"type": "object", "properties": schemas, "required": list(required)}


TEXT = {"type": "string"}
UNION = properties(["label"], label=TEXT) | {"oneOf": [properties(["url"], url=TEXT), properties(["file"], file=TEXT)]}


def test_an_answers_schema_is_held_to_what_it_means():
    def allowed(schema, *values):
        prompt = prepare(load(), {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}})
        return [accepts(load(), prompt, json.dumps(value, ensure_ascii=False)) for value in values]

    assert allowed(UNION, {"label": "a", "file": "b"}, {"file": "b"}, {"label": "a"}) == [True, False, False]
    assert allowed(TEXT | {"pattern": r"^[\p{L} ]+$"}, "Köln") == [True]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_coder"])
@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        (properties(a=TEXT | {"minLength": 1, "maxLength": 65536}), {"a": 'say "hi"\nthen go'}),
        (properties(["path"], path=TEXT, offset=TEXT, limit=TEXT), {"path": "a", "limit": "1", "offset": "2"}),
        (properties(a=TEXT | {"pattern": "^https?://"}), {"a": "https://x"}),
        (properties(a={"type": "array"}, b=properties()), {"a": [1, "x"], "b": {"k": 1}}),
        (properties(["a"]), {"a": 1}),
        (properties(a={"type": "number", "minimum": 0, "maximum": 90}), {"a": 48.8566141}),
        (properties(a={"type": "integer", "nullable": True}), {"a": None}),
        (properties(a=TEXT, b=TEXT) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": "x"}),
        (properties(a=TEXT | {"maxLength": 200}), {"a": 'the "moor" button'}),
        (properties(a=TEXT | {"pattern": r"^.+\.txt$"}), {"a": "C:\\logs\\may.txt"}),
        (properties(a=TEXT | {"format": "uri"}), {"a": "https://example.org/Köln"}),
        (properties(a={"type": "object", "maxProperties": 4}), {"a": {"k": 1}}),
        (properties(a={"type": "object", "patternProperties": {"^x-": TEXT}}), {"a": {"x-trace": "on"}}),
        (properties(a=UNION), {"a": {"label": "May", "file": "may.txt"}}),
        (UNION, {"label": "May", "file": "may.txt"}),
        (properties(pattern=TEXT, items=TEXT, type=TEXT), {"pattern": "a", "items": "b", "type": "c"}),
    ],
)
def test_the_grammar_never_forbids_a_right_call(family, parameters, arguments):
    model = load(family=family)
    prompt = prepare(model, {"tools": [{"function": {"name": "f", "parameters": parameters}}]})
    assert accepts(model, prompt, spell_calls(model.calls, [("f", arguments)]))
    assert not accepts(
        model, prompt, spell_calls(model.calls, [("f", arguments)]).replace("{", "5", 2).replace("=f>", "=f>5")
    )


@pytest.mark.parametrize(("text", "fits"), [("https://x", True), ("ftp://x", False)])
def test_a_strict_pattern_may_match_a_part(text, fits):
    tool = {"name": "f", "strict": True, "parameters": properties(["a"], a=TEXT | {"pattern": "^https?://"})}
    prompt = prepare(load(), {"tools": [{"function": tool}]})
    assert accepts(load(), prompt, spell_calls(load().calls, [("f", {"a": text})])) == fits


@pytest.mark.parametrize(("template", "order"), [("{{ tools }}", "z B a"), ("Tools: {{ tools_ts_str }}", "a z B")])
def test_a_forced_call_has_the_order_of_the_prompt(template, order):
    model = load(family="kimi_k2", chat_template=template)
    tools = [{"function": {"name": "f", "parameters": properties(["z", "a"], z=TEXT, B=TEXT, a=TEXT)}}]
    prompt = prepare(model, {"tools": tools, "tool_choice": "required"})
    calls = [spell_calls(model.calls, [("f", dict.fromkeys(keys, "x"))]) for keys in (order.split(), "Baz")]
    assert [accepts(model, prompt, call) for call in calls] == [True, False]


def test_a_scalar_answer_cannot_skip_open_reasoning(qwen3):
    prompt = prepare(qwen3, {"structured_outputs": {"json": {"type": "boolean"}}}, "reasoning")
    assert [accepts(qwen3, prompt, text) for text in ("true", "</think>true")] == [False, True]


def test_open_reasoning_is_closed_before_the_answer_or_skipped_by_json(qwen3):
    prompt, answer = prepare(qwen3, JSON, "reasoning"), '{"n": 1, "e": "x"}'
    assert [accepts(qwen3, prompt, text) for text in ("Hm.</think>" + answer, answer, "Hm.")] == [True, True, False]
    assert not accepts(qwen3, prepare(qwen3, JSON, "content"), THOUGHT + answer)


@pytest.mark.parametrize("broken", [{"properties": {"a": {"$ref": "#/$defs/absent"}}}, {"type": "string"}])
def test_a_schema_that_does_not_compile(qwen3, broken):
    def tools(**more):
        return {"tools": [TOOLS["tools"][0], {"function": {"name": "g", "parameters": broken, **more}}]}

    prompt = prepare(qwen3, tools())
    assert accepts(qwen3, prompt, G.replace("{}", '{"any": [1]}'))
    assert not accepts(qwen3, prompt, G.replace("{}", "[]"))
    assert not accepts(qwen3, prompt, F.replace("1", "10"))
    with pytest.raises(InvalidRequest, match=r"`tools\[1\]` is strict"):
        build_grammar(qwen3, prepare(qwen3, tools(strict=True)))


@pytest.mark.parametrize(
    "request_",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/$defs/absent"}}}},
        {"structured_outputs": {"regex": "("}},
        {"structured_outputs": {"grammar": "root ::= absent"}},
        {"structured_outputs": {"structural_tag": {"format": {"type": "nonsense"}}}},
    ],
)
def test_a_format_that_does_not_compile_is_refused(request_):
    with pytest.raises(InvalidRequest, match="cannot be compiled") as raised:
        build_grammar(load(), prepare(load(), request_))
    assert raised.value.param in request_


@pytest.mark.parametrize("family", FAMILIES)
def test_whatever_the_grammar_allows_parses_and_fits(family, tmp_path):
    model = load(with_markers(tmp_path, family), family=family)
    budget = {"thinking_token_budget": 3}
    for seed, start in enumerate(["either", "reasoning", "either", "content"] * 2):
        parsed = random_reply(model, prepare(model, TOOLS | budget | {"tool_choice": "required"}, start), seed)
        assert (parsed.finish_reason, parsed.content) == ("tool_calls", None)
        for call in parsed.tool_calls:
            jsonschema.validate(json.loads(call.arguments), {"f": SCHEMA, "g": {"const": {}}}[call.name])
        jsonschema.validate(json.loads(random_reply(model, prepare(model, JSON | budget, start), seed).content), SCHEMA)


@pytest.mark.parametrize(("mib", "rounds_built"), [(DEFAULT_CACHE_MIB, 1), (0.001, 2)])
async def test_a_grammar_is_built_once_for_all_turns_if_it_fits(qwen3, monkeypatch, request, mib, rounds_built):
    limit_caches(mib)
    request.addfinalizer(lambda: limit_caches(DEFAULT_CACHE_MIB))
    built = []
    monkeypatch.setattr(cache, "build_grammar", lambda *given: built.append(given) or build_grammar(*given))
    grammars = cache.GrammarCache(qwen3)
    kinds = [(TOOLS, "either"), (TOOLS, "reasoning"), (TOOLS | NAMED, "either"), (JSON, "either")]
    kinds.append(({"tools": TOOLS["tools"][:1]}, "either"))
    for text in ("Hi", "And now?"):
        for fields, start in kinds:
            prompt = prepare(qwen3, fields | {"prompt": text}, start)
            assert await grammars.grammar(prompt) == build_grammar(qwen3, prompt)
    assert len(built) == rounds_built * len(kinds)
