import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic_core import from_json

from serve_app.api.messages.tool_input import ToolInput

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)
SCRAPS = st.lists(st.sampled_from([*'{}[]",:\\\n u1-.', '"a":', "true", "NaN", "\\ud83c", "\\u00e9", "1e999"]))


def passed(text, size):
    guard, sent = ToolInput(), ""
    for start in range(0, len(text), size):
        if sent := sent + guard.feed(text[start : start + size]):
            from_json(sent, allow_partial=True)  # As the SDKs do after every delta.
    return sent + guard.finish()


@given(st.dictionaries(st.text(), VALUES, max_size=3), st.booleans(), st.integers(1, 9))
def test_an_object_passes_unchanged(value, ensure_ascii, size):
    text = json.dumps(value, ensure_ascii=ensure_ascii)
    assert passed(text, size) == text


@given(st.sampled_from(["{", '{"a": ', '{"a": [', '{"a": "', "x"]), SCRAPS, st.integers(1, 9))
def test_anything_becomes_an_object(start, scraps, size):
    text = start + "".join(scraps)
    assert isinstance(from_json(passed(text, size), allow_inf_nan=False), dict)
    assert passed(text, size) == passed(text, len(text))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('{"a": "one\ntwo \\d"}', {"a": "one\ntwo \\d"}),
        ('{"a": 1, b: 2}', {"a": 1, "raw_arguments": '{"a": 1, b: 2}'}),
        ("port=Cork", {"raw_arguments": "port=Cork"}),
    ],
)
def test_nothing_of_broken_arguments_is_lost(text, value):
    assert json.loads(passed(text, 1)) == value
