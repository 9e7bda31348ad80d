"""Made-up models whose formats no built-in family reads. Each has one concept of the table, or an awkward spelling."""

import re
from typing import NamedTuple

from tests.support.models import load
from tests.support.published import with_tokens

_TEMPLATE = """
{%- macro nested(value) -%}
    {%- if value is mapping %}{% for k, v in value.items() %}§§§<{{ k }}>{{ nested(v) }}§§§</{{ k }}>{% endfor -%}
    {%- elif value is string %}{{ value -}}
    {%- elif value is sequence %}{% for v in value %}§§§<li>{{ nested(v) }}§§§</li>{% endfor -%}
    {%- else %}{{ value | tojson }}{% endif -%}
{%- endmacro -%}
{%- macro bare(value) -%}
    {%- if value is mapping %}{{ '{' }}{% for k, v in value.items() %}{{ k }}:{{ bare(v) }}{{ ',' * (not loop.last) }}
        {%- endfor %}{{ '}' -}}
    {%- elif value is string %}<|q|>{{ value }}<|q|>
    {%- elif value is sequence %}[{% for v in value %}{{ bare(v) }}{{ ',' * (not loop.last) }}{% endfor %}]
    {%- else %}{{ value | tojson }}{% endif -%}
{%- endmacro -%}
{%- macro raw(value) %}{{ value if value is string else value | tojson }}{% endmacro -%}
{%- if tools %}<|from|>system<|says|>{{ tools | tojson }}<|over|>{% endif -%}
{%- for m in messages -%}
    <|from|>{{ m.role }}
    {%- if m.role != 'assistant' %}<|says|>{{ m.content }}
    {%- else -%}
        {%- if m.reasoning_content %}THINKING{% endif -%}
        {%- if m.content %}ANSWER{% endif -%}
        {%- if m.tool_calls %}BEFORE{% for call in m.tool_calls -%}
            {%- set name, arguments = call.function.name, call.function.arguments -%}
            {{ '' }}CALL{% if not loop.last %}BETWEEN{% endif -%}
        {%- endfor %}AFTER{% endif -%}
    {%- endif -%}
    <|over|>
{%- endfor -%}
{%- if add_generation_prompt %}<|from|>assistant{% endif -%}
"""
_NEXT = "{% if m.tool_calls %}<|next|><|from|>assistant{% endif %}"


class Format(NamedTuple):
    call: str
    before: str = ""
    between: str = ""
    after: str = ""
    thinking: str = "<muse>{{ m.reasoning_content }}</muse>"
    answer: str = "{{ m.content }}"
    tokens: str = ""
    """Added tokens, besides those of the form `<|…|>`."""

    @property
    def added(self):
        return [*re.findall(r"<\|[^|]+\|>", self.template), *self.tokens.split()]

    @property
    def template(self):
        return re.sub(
            "THINKING|ANSWER|BEFORE|(?<![A-Z])CALL|BETWEEN|AFTER",
            lambda found: "{{ '' }}" + getattr(self, found[0].lower()).replace("\n", "{{ '\\n' }}") + "{{ '' }}",
            _TEMPLATE,
        )


def _each(argument, between=""):
    return "{% for k, v in arguments.items() %}" + argument + f"{{{{ '{between}' * (not loop.last) }}}}{{% endfor %}}"


_JSON = "{{ arguments | tojson }}"
_ENVELOPE = '{"name": "{{ name }}", "arguments": ' + _JSON + "}"
_PYTHON = "{{ name }}(" + _each("{{ k }}={{ ([v] | string)[1:-1] }}", ", ") + ")"
_TYPE = "{{ 'text' if v is string else 'map' if v is mapping else 'list' if v is sequence else 'scalar' }}"
_CDATA = "{{ '<![CDATA[' ~ v ~ ']]>' if v is string and '<' in v else raw(v) }}"

FORMATS = {
    "array": Format(_ENVELOPE, "<acts>[", ", ", "]</acts>", tokens="<acts> </acts>"),
    "array_after_a_word": Format(_ENVELOPE, " actions[", ", ", "]"),
    "array_as_the_whole_reply": Format(_ENVELOPE, "[", ", ", "]"),
    "name_as_key": Format('{"{{ name }}": ' + _JSON + "}", "<|acts|>[", ", ", "]<|/acts|>"),
    "other_keys": Format('<act>{"n":{{ loop.index }},"tool":"{{ name }}","with":' + _JSON + "}</act>", between="\n"),
    "name_last": Format('<|act|>{"arguments": ' + _JSON + ', "name": "{{ name }}"}<|/act|>'),
    "wrapped": Format('{"id": "{{ call.id }}", "function": ' + _ENVELOPE + "}", "<|acts|>\n", "\n"),
    "indented": Format("<act>\n{{ {'name': name, 'input': arguments} | tojson(indent=2) }}\n</act>", between="\n"),
    "prose": Format("\nAction: {{ name }}\nAction Input: " + _JSON),
    "id_first": Format("<|act|>{{ call.id }}<|tool|>{{ name }}<|with|>" + _JSON + "<|/act|>", "<|acts|>"),
    "python": Format(_PYTHON, "<|acts|>[", ", ", "]<|/acts|>"),
    "python_lines": Format(_PYTHON, "<acts>\n", "\n", "\n</acts>"),
    "python_as_the_whole_reply": Format(_PYTHON, "[", ", ", "]"),
    "bare": Format("<|act|>{{ name }}{{ bare(arguments) }}<|/act|>"),
    "tags": Format(
        '<use tool="{{ name }}">\n' + _each('<arg name="{{ k }}">{{ raw(v) }}</arg>\n') + "</use>", between="\n"
    ),
    "tags_on_lines": Format("<|act|>{{ name }}" + _each("<|key|>{{ k }}<|is|>\n{{ v }}\n<|/key|>") + "<|/act|>"),
    "key_as_tag": Format('<use tool="{{ name }}">' + _each("<{{ k }}>{{ raw(v) }}</{{ k }}>") + "</use>"),
    "cdata": Format('<use tool="{{ name }}">' + _each('<arg name="{{ k }}">' + _CDATA + "</arg>") + "</use>"),
    "nested_tags": Format(
        '§§§<use tool="{{ name }}">{{ nested(arguments) }}§§§</use>', "§§§<acts>", "", "§§§</acts>", tokens="§§§"
    ),
    "typed_tags_of_several_tokens": Format(
        '<|(|>use tool="{{ name }}" n="{{ loop.index }}"<|:|>'
        + _each('<|(|>arg key="{{ k }}" kind="' + _TYPE + '"<|:|>{{ raw(v) }}<|)|>arg<|:|>')
        + "<|)|>use<|:|>",
        thinking="<|(|>muse<|:|>{{ m.reasoning_content }}<|)|>muse<|:|>",
        answer="<|(|>say<|:|>{{ m.content }}<|)|>say<|:|>",
    ),
    "framed_answer": Format(
        "<act>" + _ENVELOPE + "</act>",
        answer="{{ m.content if m.tool_calls else '<say>\\n' ~ m.content ~ '\\n</say>' }}",
    ),
    "messages": Format(
        " for={{ name }}<|says|>" + _JSON,
        between="<|next|><|from|>assistant",
        thinking=" for=me<|says|>{{ m.reasoning_content }}<|next|><|from|>assistant",
        answer=" for=you<|says|>{{ m.content }}" + _NEXT,
    ),
    "messages_with_a_section": Format(
        "<|act|>{{ name }}<|with|>" + _JSON + "<|/act|>",
        before="<|acts|>",
        thinking="<|muse|>{{ m.reasoning_content }}<|next|><|from|>assistant",
        answer="<|says|>{{ m.content }}" + _NEXT,
    ),
}
UNREADABLE = Format("<act>{{ name }}\n" + _each("{{ k }}: {{ raw(v) }}\n") + "</act>")


def format_folder(form, folder, **config):
    return with_tokens(folder, form.added, ["<|over|>"], {"default": form.template}, config)


def load_format(form, folder, **settings):
    return load(format_folder(form, folder), **settings)
