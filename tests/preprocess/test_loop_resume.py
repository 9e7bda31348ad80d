"""Templates that try to make a resumed loop write something else than a whole rendering does."""

import pytest

from deployments.contracts.errors import InvalidRequest
from deployments.preprocess.template import Template

NS = "{% set ns = namespace(n=0, last=none, seen=[]) %}"
RESUMED = [
    NS + "{% for m in messages %}{% set ns.new %}{{ ns.new }}.{% endset %}{{ m.text }}{{ ns.new }}{% endfor %}",
    "{% for m in messages %}{{ m.text }}{{ loop.index }}{{ ',' if not loop.last }}{% endfor %}",
    "{% for m in messages %}{{ m.text }}{{ loop.previtem }}{{ loop.nextitem }}{{ loop.cycle(1, 2) }}{% endfor %}",
    "{% for m in messages %}{{ m.text }}{{ messages[loop.index0 + 1] }}{{ messages[0] }}{% endfor %}",
    NS + "{% for m in messages %}{% set ns.seen = ns.seen + [m] %}{{ m.text }}{{ ns.seen|length }}{% endfor %}{{ ns }}",
    "{% macro f(m) %}{{ m.text }}{% endmacro %}{% if 1 %}{% for m in messages %}{{ f(m) }}{% endfor %}{% endif %}",
    "{{ messages|length }}{% for m in messages[1:] %}{{ m.text }}{% endfor %}{% set messages = 1 %}",
]
OTHERS = [
    "{% for m in messages %}{{ loop.revindex }}{% endfor %}",
    "{% for m in messages %}{{ loop['length'] }}{% endfor %}",
    "{% for m in messages %}{{ loop.changed(m.n // 3) }}{% endfor %}",
    "{% for m in messages %}{{ messages|length }}{% endfor %}",
    "{% for m in messages %}{{ messages[loop.index0 - 1] }}{% endfor %}",
    "{% for m in messages %}{{ messages[loop.index0 + 3] }}{% endfor %}",
    "{% for m in messages %}{{ messages[loop.index0:] }}{% endfor %}",
    "{% set all = {'a': messages} %}{% for m in messages %}{{ all['a'][-1] }}{% endfor %}",
    "{% macro g() %}{{ messages[-1] }}{% endmacro %}{% macro f() %}{{ g() }}{% endmacro %}"
    "{% for m in messages %}{{ f() }}{% endfor %}",
    "{% macro f() %}{{ m }}{% endmacro %}{% set m = messages|length %}{% for m in messages %}{{ f() }}{% endfor %}",
    "{% macro f() %}{{ messages[-1] }}{% endmacro %}{% set g = f %}{% for m in messages %}{{ g() }}{% endfor %}",
    "{% if messages|length is odd %}{% macro f() %}a{% endmacro %}{% else %}{% macro f() %}b{% endmacro %}{% endif %}"
    "{% for m in messages %}{{ f() }}{% endfor %}",
    "{% set c = cycler(1, 2, 3) %}{% for m in messages %}{{ c.next() }}{% endfor %}",
    "{% set rest = messages|select %}{% for m in messages %}{{ rest|first }}{% endfor %}",
    "{% set x = 1 if messages|length is odd else true %}{% for m in messages %}{{ x }}{% endfor %}",
    "{% set x = dict(a=1, b=2) if messages|length is odd else dict(b=2, a=1) %}"
    "{% for m in messages %}{{ x }}{% endfor %}",
    NS + "{% for m in messages %}{% set ns.last = ns.last or cycler(1, 2, 3) %}{{ ns.last.next() }}{% endfor %}",
    NS + "{% set other = ns if messages|length is odd else namespace(n=0, last=none, seen=[]) %}"
    "{% for m in messages %}{% set ns.n = ns.n + 1 %}{{ other.n }}{% endfor %}",
    NS + "{% for m in messages %}{{ ns.last is sameas loop.previtem }}{% set ns.last = m %}{% endfor %}",
    NS + "{% for m in messages %}{% set ns.n = m.n %}{% endfor %}{% for m in messages %}{{ ns.n }}{% endfor %}",
    "{% for m in messages %}{{ m.n }}{% if m.n == 4 %}{% break %}{% endif %}{% endfor %}",
    "{% for m in messages if m.n is odd %}{{ m.n }}{{ loop.last }}{% else %}none{% endfor %}",
    "{% for m in messages|reverse %}{{ m.n }}{% endfor %}",
    "{% filter upper %}{% for m in messages %}{{ m.text }}{% endfor %}{% endfilter %}",
]


def history(length):
    return {"messages": [{"n": n, "text": f"text{n}"} for n in range(length)]}


@pytest.mark.parametrize("source", RESUMED + OTHERS)
def test_the_text_is_that_of_a_whole_rendering(source):
    template, last = Template(source, {}), None
    for length in (1, 2, 3, 6, 7, 8, 8, 5, 9, 30, 31, 10):
        last = template.extend(history(length), last)
        assert "".join(last.parts) == template.render(history(length))


@pytest.mark.parametrize("source", RESUMED)
def test_earlier_iterations_are_not_run_again(source):
    template = Template(source, {})
    last = template.extend(history(8), None)
    last.parts[:] = [part.replace("text3", "kept") for part in last.parts]
    assert "kept" in "".join(template.extend(history(9), last).parts)


def test_a_loop_that_reads_the_clock_is_run_again():
    template = Template("{% for m in messages %}{{ strftime_now('%f') }}{% endfor %}", {})
    last = template.extend(history(8), None)
    last.parts[0] = "kept"
    assert "kept" not in template.extend(history(9), last).parts


def test_a_template_cannot_change_a_message():
    template = Template("{% for m in messages %}{% set m.text %}[{{ m.text }}]{% endset %}{% endfor %}", {})
    with pytest.raises(InvalidRequest, match="non-namespace"):
        template.extend(history(2), None)


def test_a_loop_that_cannot_be_resumed_keeps_no_checkpoints():
    template = Template("{% for m in messages|select %}{{ m.n }}{% endfor %}", {})
    assert [loop.checkpoints for loop in template.extend(history(50), None).loops.values()] == [[]]
