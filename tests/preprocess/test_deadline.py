"""Each kind of work that a client's input can prolong stops at the deadline."""

import time

import pytest
from jsonschema import SchemaError, validators

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Constraints, Conversation, Message, Request, Tool
from deployments.families.kimi_typescript import typescript
from deployments.preprocess.preprocessor import Preprocessor
from deployments.preprocess.schemas import check_schemas
from deployments.preprocess.template import Template
from deployments.preprocess.token_cache import CachedEncoder
from deployments.runtime.deadline import check_deadline, deadline
from tests.support.models import gpt_oss_in, load

pytestmark = pytest.mark.timeout(60)

DRAFTS = [
    *(f"http://json-schema.org/draft-0{number}/schema#" for number in (3, 4, 6, 7)),
    *(f"https://json-schema.org/draft/{date}/schema" for date in ("2019-09", "2020-12")),
]


def check_schema(schema):
    check_schemas(Constraints(), [Tool("f", "", schema, strict=True)])


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in x %}" * 3 + "{% endfor %}" * 3,
        "{% for a in x %}{{ loop.length if -1 in x }}{% endfor %}",
        "{% for a in x if -1 in x %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f([x | length, 50] | min) }}",
        "{{ x | reject('in', x) | join }}",
        "{{ ([x] * x | length) | map('max') | select | join }}",
    ],
)
def test_a_template_that_would_run_for_ever_is_cut_off(source):
    template = Template(source + "done", {})
    with pytest.raises(TimeoutError), deadline(0.02):
        template.render({"x": list(range(300_000))})
    with deadline(10):
        assert template.render({"x": [0]}) == "done"


@pytest.mark.parametrize("draft", DRAFTS)
def test_checking_a_large_schema_is_cut_off(draft):
    check_schema({"$schema": draft})
    nested = {"properties": {"a": {"properties": {str(number): {} for number in range(30_000)}}}}
    with pytest.raises(TimeoutError), deadline(0.05):
        check_schema({"$schema": draft, "properties": {"a": nested}})


@pytest.mark.parametrize("draft", DRAFTS)
@pytest.mark.parametrize(
    "member",
    [{"type": 3}, {"required": ["a", "a"]}, {"enum": [1, True]}, {"enum": [{"a": [1]}, {"a": [1.0]}]}, {"items": 0}],
)
def test_a_schema_is_judged_as_the_library_judges_it(draft, member):
    schema = {"$schema": draft, "properties": {"a": {"properties": {"b": member}}}}
    expected = found = None
    try:
        validators.validator_for(schema).check_schema(schema, format_checker=None)
    except SchemaError as error:
        expected = f"`tools[0]` is not a valid JSON schema: {error.message} at {error.json_path}."
    try:
        check_schema(schema)
    except InvalidRequest as error:
        found = error.message
    assert found == expected


def test_long_lists_in_a_schema_take_linear_time():
    names, started = [f"p{number}" for number in range(40_000)], time.process_time()
    check_schema({"$schema": DRAFTS[1], "enum": [{"a": name} for name in names]})
    parameters = {"properties": {name: {} for name in names}, "required": names}
    assert "p39999: any" in typescript([{"type": "function", "function": {"name": "f", "parameters": parameters}}])
    assert time.process_time() - started < 5


def test_many_inputs_many_messages_and_long_texts_are_cut_off(tmp_path):
    gpt_oss = load(gpt_oss_in(tmp_path))
    many = Conversation(messages=[Message("user", "a", name=str(number)) for number in range(50_000)])
    for model, inputs in ((load(), ["a"] * 50_000), (gpt_oss, [many]), (gpt_oss, ["ab " * 5_000_000])):
        preprocessor = Preprocessor(model)
        with pytest.raises(TimeoutError), deadline(0.02):
            preprocessor.prepare(Request(model="m", inputs=inputs))


def test_the_token_cache_is_whole_after_a_timeout():
    tokenizer = load().tokenizer
    encoder, text = CachedEncoder(tokenizer), "".join(f"<|im_start|>turn {number}" for number in range(5000))
    with pytest.raises(TimeoutError), deadline(0.01):
        encoder.encode(text)
    assert encoder.encode(text).tolist() == tokenizer.encode(text)


def test_time_in_which_the_process_did_not_run_is_not_counted(monkeypatch):
    with deadline(30):
        later = time.monotonic() + 3600
        monkeypatch.setattr(time, "monotonic", lambda: later)
        check_deadline()
        spent = time.process_time() + 31
        monkeypatch.setattr(time, "process_time", lambda: spent)
        later += 31
        with pytest.raises(TimeoutError):
            check_deadline()
    check_deadline()
