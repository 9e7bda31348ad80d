"""The parser as Postprocess drives it: markers count by their ids."""

import msgspec
import pytest

from deployments.contracts.request import Tool
from deployments.contracts.steps import Step
from deployments.families import FAMILIES
from deployments.postprocess.call_check import check_call
from deployments.postprocess.choice import Choice
from deployments.postprocess.parsed import gather
from deployments.preprocess.preprocessor import Preprocessor
from serve_app.api.chat.reader import read_chat
from tests.support.cases import OUTPUTS, check_parse, played

TOOLS = {"tools": [{"function": {"name": "f"}}]}
CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'


def prepare(model, request):
    return Preprocessor(model).prepare(read_chat({"prompt": "Hi"} | request).request("m"))


def run(model, prompt, token_ids, finish="length", done=0):
    choice = Choice(model, prompt, msgspec.structs.replace(prompt.sequences[0], generated_ids=token_ids[:done]))
    return choice.feed(Step(0, token_ids[done:], finish)).events


@pytest.mark.parametrize("case", OUTPUTS, ids=lambda case: case["id"])
def test_output_cases(models, case):
    model = models(case["family"])
    prompt = prepare(model, case["request"])
    prompt.start = "reasoning" if case["starts_in_reasoning"] else "either"
    events = run(model, prompt, *played(case, model))
    check_parse(case, msgspec.to_builtins(gather(events, events[-1].reason)))


def test_a_marker_spelled_in_ordinary_tokens_is_text(models):
    model = models("qwen3")
    encode, spell = model.tokenizer.encode, model.tokenizer.encode_literal
    token_ids = encode("<think>") + spell("a</think>b") + encode("</think>") + spell(CALL + "<|im_end|>")
    parsed = gather(run(model, prepare(model, TOOLS), token_ids), "length")
    assert (parsed.reasoning, parsed.content, parsed.tool_calls) == ("a</think>b", CALL + "<|im_end|>", [])


def test_skip_special_tokens_false_shows_stray_tokens(models):
    model = models("qwen3")
    token_ids = model.tokenizer.encode("a<|im_start|>b")
    contents = [
        gather(run(model, prepare(model, {"skip_special_tokens": skip}), token_ids), "stop").content
        for skip in (True, False)
    ]
    assert contents == ["ab", "a<|im_start|>b"]


def test_reasoning_tokens_are_counted_with_their_markers(models):
    model = models("qwen3")
    events = run(model, prepare(model, {}), model.tokenizer.encode("<think>one two</think>three"))
    assert (events[-1].usage.reasoning_tokens, events[-1].usage.output_tokens) == (4, 5)


def test_a_resumed_reply_has_the_same_calls_and_ids(models):
    model = models("qwen3")
    prompt, token_ids = prepare(model, TOOLS), model.tokenizer.encode(f"<think>a</think>b{CALL}\n{CALL}")
    whole = run(model, prompt, token_ids)
    for cut in range(1, len(token_ids)):
        assert run(model, prompt, token_ids[:cut], None) + run(model, prompt, token_ids, done=cut) == whole
    other = run(model, prepare(model, TOOLS | {"prompt": "Ho"}), token_ids)
    assert len({call.id for call in gather(whole + other, "stop").tool_calls}) == 4


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"harmony"}))
def test_a_template_without_tools_gets_the_familys_own_form(models, family):
    model = models(family)
    text = Preprocessor(model).render(read_chat({"prompt": "Hi"} | TOOLS).conversation())
    assert (model.calls.trigger or '"parameters"') in text


@pytest.mark.parametrize(
    ("name", "arguments", "schema", "expected"),
    [
        ("f", '{"n": 1}', {"properties": {"n": {"type": "integer"}}}, ("valid", "")),
        ("f", '{"n": "1"}', {"properties": {"n": {"type": "integer"}}}, ("schema_miss", "properties/n/type")),
        ("f", '{"n": "b"}', {"properties": {"n": {"pattern": "^a"}}}, ("schema_miss", "properties/n/pattern")),
        ("f", '{"n": ', {}, ("invalid_json", "")),
        ("g", "{}", {}, ("unknown_tool", "")),
        ("f", "{}", {"$ref": "urn:elsewhere"}, ("unchecked", "")),
        ("f", '{"n": "' + "a" * 80 + '!"}', {"properties": {"n": {"pattern": "^(a|aa)+$"}}}, ("unchecked", "")),
    ],
)
def test_a_call_is_checked_against_its_schema(name, arguments, schema, expected):
    assert check_call(name, arguments, [Tool("f", "", schema)]) == expected
