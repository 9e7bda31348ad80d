"""`reasoning_effort` and the thinking switch reach a template in its own words."""

import pytest

from deployments.contracts.request import Conversation, Message
from deployments.preprocess.preprocessor import Preprocessor
from tests.support.models import load

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def refusing(variable, default, *levels):
    return (
        f"{{% set level = {variable} | default('{default}') %}}"
        f"{{{{ level if level in {list(levels)} else raise_exception('Unknown level.') }}}}"
    )


def rendered(template, effort=None, **variables):
    model = load(chat_template=template + "{{ '' }}", family="plain")
    conversation = Conversation(messages=[Message("user", "Hi")], reasoning_effort=effort, template_kwargs=variables)
    return Preprocessor(model).render(conversation)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (refusing("reasoning_effort", "xhigh", "low", "medium", "xhigh"), "low low low medium xhigh xhigh xhigh"),
        (refusing("reasoning_effort", "none", "none", "high"), "none none high high high high high"),
        (refusing("thinking_effort", "max", "no_think", "low", "max"), "no_think low low low max max max"),
        ("{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}", "low low low high high max max"),
        ("{{ reasoning_effort if reasoning_effort in ['high', 'max'] else '-' }}", "- - - - high max max"),
        ("{{ reasoning_strength }}", "low low low medium high high high"),
        ("{{ {'enabled': '+', 'disabled': '-'}.get(thinking_mode, '?') }}", "- + + + + + +"),
        ("{{ '-' if thinking_budget == 0 else '+' }}", "- + + + + + +"),
    ],
)
def test_each_effort_gets_the_nearest_level(template, expected):
    assert [rendered(template, effort) for effort in EFFORTS] == expected.split()


def test_the_switch_works_on_a_template_that_has_only_levels():
    template = refusing("reasoning_effort", "no_think", "no_think", "low", "high")
    found = [rendered(template), rendered(template, enable_thinking=True), rendered(template, "low", thinking=False)]
    assert found == ["no_think", "high", "no_think"]
    assert rendered(template, "low", enable_thinking=True) == "low"
    assert rendered(template, "max", reasoning_effort="low") == "low"
