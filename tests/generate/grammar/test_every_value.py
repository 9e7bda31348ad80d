"""The grammar allows every value that a schema allows, and the model is shown all that the grammar holds it to."""

import json
import re
from itertools import product

import pytest
import xgrammar
from hypothesis import given
from hypothesis import strategies as st

from deployments.families.spelling import spell_calls
from deployments.generate.grammar.patterns import Unreadable, whole_in_json
from deployments.generate.grammar.schemas import SchemaAdapter
from deployments.generate.stop_tokens import end_token_ids
from deployments.preprocess.preprocessor import Preprocessor
from serve_app.api.chat.reader import read_chat
from tests.generate.grammar.test_grammar import TEXT, prepare, properties
from tests.support.grammars import accepts, matcher
from tests.support.models import load
from tests.support.schemas import SCHEMAS, valid_values

TOOLS = {"tools": [{"function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]}
CALLS = [(name, value) for name, schema in SCHEMAS.items() for value in valid_values(schema, 12)]
PATCH_GRAMMAR = """\
start: "*** Begin Patch" LF line+ "*** End Patch" LF?
line: ("+" | "-") /(.*)/ LF -> change  // One "changed" line.
%import common.LF
"""


def spelled(model, name, arguments):
    if model.family.layout == "channels":
        text = json.dumps(arguments, ensure_ascii=False)
        return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{text}"
    return spell_calls(model.calls, [(name, arguments)])


def forbidden(model, request, calls):
    prompt = prepare(model, request, "either" if model.family.layout == "channels" else "content")
    follower, refused = matcher(model, prompt), []
    for call in calls:
        follower._matcher.reset()
        token_ids = model.tokenizer.encode(spelled(model, *call)) + end_token_ids(model)[:1]
        refused += [] if all(map(follower.try_accept, token_ids)) else [call]
    return refused


def test_every_valid_call_is_allowed(published):
    assert len(CALLS) == 48
    assert forbidden(published[1], TOOLS, CALLS) == []


def test_the_prompt_shows_every_name_choice_and_bound(published):
    prompt = Preprocessor(published[1]).render(read_chat({"prompt": "Hi"} | TOOLS).conversation())
    facts = ["quay_name", "slot_number", "300", "tugboat", "flooding", "warning", "east_side", "local_file", "A-Za-z"]
    assert [fact for fact in facts if fact not in prompt] == []


@pytest.mark.parametrize("family", ["qwen3", "qwen3_coder", "glm47", "deepseek_v32", "gemma4"])
def test_a_call_needs_its_required_properties_in_any_order_and_their_types(models, family):
    schema = properties(["command", "purpose"], command=TEXT, timeout={"type": "integer"}, purpose=TEXT)
    right = [{"purpose": "a", "command": "b"}, {"command": "a", "purpose": "b", "timeout": 5}]
    wrong = [{"command": "a", "timeout": 5}, {"command": "a", "purpose": "b", "timeout": "soon"}]
    request = {"tools": [{"function": {"name": "f", "parameters": schema}}]}
    assert forbidden(models(family), request, [("f", each) for each in right + wrong]) == [
        ("f", each) for each in wrong
    ]


def test_a_short_length_holds_in_a_call_that_is_not_strict():
    request = {"tools": [{"function": {"name": "f", "parameters": properties(["a"], a=TEXT | {"maxLength": 5})}}]}
    calls = [("f", {"a": 'a "b"'}), ("f", {"a": "abcde"}), ("f", {"a": "abcdef"})]
    assert forbidden(load(), request, calls) == calls[2:]


def test_a_part_of_a_schema_may_allow_what_the_whole_would_leave_unevaluated():
    schema = properties(a=TEXT) | {"allOf": [{"unevaluatedProperties": True}], "unevaluatedProperties": False}
    request = {"tools": [{"function": {"name": "f", "parameters": schema}}]}
    assert forbidden(load(), request, [("f", {"a": "ebb", "b": 1}), ("f", {"a": 1})]) == [("f", {"a": 1})]


@pytest.mark.parametrize("listed", ["a", "face", "7", "_", "Zone"])
def test_an_open_object_takes_other_keys_whatever_it_lists(listed):
    schema = properties(**{listed: TEXT}) | {"additionalProperties": True}
    calls = [("f", {key: 1}) for key in ("b", "fa", "faces", "fog", "0", "ö", listed)]
    assert forbidden(load(), {"tools": [{"function": {"name": "f", "parameters": schema}}]}, calls) == calls[-1:]


def test_a_listed_property_cannot_pass_for_another():
    schema = properties(["n"], n={"type": "integer"}, no=TEXT) | {"additionalProperties": True}
    calls = [("f", {"n": 1, "note": [], "": 1, 'n"': 2}), ("f", {"n": 1, "no": []})]
    assert forbidden(load(), {"tools": [{"function": {"name": "f", "parameters": schema}}]}, calls) == calls[1:]


@pytest.mark.parametrize(
    ("rule", "right", "wrong"),
    [
        ({"minLength": 2, "maxLength": 4}, ['"\\\n\x01', "öö"], ["a", "aaaaa", 'aaaa"', '"""""']),
        ({"maxLength": 40}, ["a" * 40, "a" * 39 + "\n", "\n" * 40], ["a" * 41, "a" * 40 + "\n"]),
        ({"pattern": r"^(.|\n)*x.{1,99}$"}, ['\n"x\\', "x" + "a" * 99], ["x", "a"]),
        ({"pattern": r"^\x41b[\x30c]$"}, ["Ab0", "Abc"], ["Abd"]),
        ({"pattern": "^.{2,3}$"}, ['"a', "a\\a"], ['"', 'aaa"']),
        ({"pattern": r"^.+\.txt$"}, ['C:\\"a".txt'], ["a\n.txt", "a.md"]),
        ({"pattern": r"^\S+\s[\"']$"}, ['a\\\t"'], ["a b"]),
        ({"pattern": "^a|b$"}, ["a\n", '"b'], ["ba"]),
    ],
)
def test_a_strict_string_is_held_to_its_rule_and_may_have_escapes(rule, right, wrong):
    prompt = prepare(load(), {"structured_outputs": {"json": TEXT | rule}})
    texts = right + wrong
    assert [text for text in texts if accepts(load(), prompt, json.dumps(text, ensure_ascii=False))] == right


ATOMS = ["a", ".", '"', r"\\", r"\n", r"\s", r"\S", r"\W", r"\d", "[^a]", r'["\\a]', r"[ -~]", "(a|.)", r"\.", "ö"]


@given(
    st.lists(st.tuples(st.sampled_from(ATOMS), st.sampled_from(["", "*", "+?", "{1,2}"])), min_size=1, max_size=3),
    st.text('a"\\\n 7.ö', max_size=3),
)
def test_a_rewritten_pattern_matches_the_json_of_what_the_pattern_matches(pieces, text):
    pattern = "".join(map("".join, pieces))
    is_matched = bool(re.fullmatch(whole_in_json(pattern), json.dumps(text, ensure_ascii=False)[1:-1], re.ASCII))
    assert is_matched == bool(re.fullmatch(pattern, text, re.ASCII)) or (is_matched and "ö" in text)
    in_schema = whole_in_json(f"^{pattern}$", is_in_schema=True)
    assert is_matched == bool(re.fullmatch(in_schema, json.dumps(text, ensure_ascii=False)[1:-1], re.ASCII))


CLASSES = [
    r"\D",
    r"\w",
    r"[^\s/]",
    r"[\w\-.]",
    r"[\u00f6a]",
    "[öa-f]",
    r"[a-f\d]",
    r"\x61",
    "öa",
    "/",
    r"\-",
    r"[^\]^]",
]


@pytest.mark.parametrize("repeat", ["", "*", "{1,40}"])
def test_xgrammar_allows_all_that_a_pattern_matches(repeat):
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([b"a"]), max_threads=1)
    texts = ["".join(each) for size in range(3) for each in product('af"\\\n 7.ö/-]', repeat=size)]
    for atom in ATOMS + CLASSES:
        pattern = f"^{atom}{repeat}a?"
        compiled = compiler.compile_json_schema(SchemaAdapter("strict").adapt(TEXT | {"pattern": pattern + "$"}))
        valid = [json.dumps(text, ensure_ascii=False) for text in texts if re.fullmatch(pattern, text, re.ASCII)]
        assert valid
        assert [text for text in valid if not xgrammar.GrammarMatcher(compiled).accept_string(text)] == [], pattern


@pytest.mark.parametrize("pattern", [".*", "(a|.)*b", "[^/]{0,99}", r"\S{33,}", "a|(b(.)c)*"])
def test_a_schemas_pattern_has_no_repeat_that_makes_masks_slow(pattern):
    assert not re.search(r"\)(\*|\{\d)", whole_in_json(pattern, is_in_schema=True))


@pytest.mark.parametrize("pattern", ["a)", r"\p{L}+", r"[\p{L} ]", "(?!a).", r"\bword", r"(a)\1", "(?i)a", "(^a|b)c"])
def test_a_pattern_that_xgrammar_would_misread_is_not_used(pattern):
    with pytest.raises(Unreadable):
        whole_in_json(pattern)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_coder", "deepseek_v32", "gemma4"])
@pytest.mark.parametrize(
    ("grammar", "right", "wrong"),
    [
        (
            ("lark", PATCH_GRAMMAR),
            '*** Begin Patch\n+"naïve" \\ /\n-\n*** End Patch\n',
            "*** Begin Patch\nx\n*** End Patch",
        ),
        (("regex", r'\d+ "[a-z]+"'), '7 "ebb"', "7 ebb"),
    ],
)
def test_a_custom_tools_grammar_is_enforced(models, family, grammar, right, wrong):
    form = {"type": "grammar", "grammar": dict(zip(("syntax", "definition"), grammar, strict=True))}
    request = {"tools": [{"type": "custom", "custom": {"name": "f", "format": form}}]}
    calls = [("f", {"input": right}), ("f", {"input": wrong})]
    assert forbidden(models(family), request, calls) == calls[1:]


def test_a_custom_tool_whose_grammar_does_not_compile_takes_any_text():
    form = {"type": "grammar", "grammar": {"syntax": "lark", "definition": "start: absent"}}
    request = {"tools": [{"type": "custom", "custom": {"name": "f", "format": form}}]}
    assert forbidden(load(), request, [("f", {"input": "x"}), ("f", {"input": 1})]) == [("f", {"input": 1})]
