"""Repairs of faults in published templates that no rewriting of the messages can get around.

A repair applies only to a template that has its clue and the faulty passage, so a corrected one is left as it is.
"""

import re
from typing import NamedTuple


class _Repair(NamedTuple):
    clue: str
    before: str
    """A pattern for the passage in front of which `insertion` goes."""
    insertion: str


_CLOSE_R1_RESULTS = "{%- if ns.is_tool %}{{ '<｜tool▁outputs▁end｜>' }}{%- endif %}{%- set ns.is_output_first = true %}"
_REPAIRS = (
    # Gemma 4 prints a null argument as Python's `None`, which the model then imitates.
    _Repair("macro format_argument(", r"\{%- elif argument is boolean -%\}", "{%- elif argument is none -%}null"),
    # It prints a turn's text after the results of that turn's calls, and then ends the turn that should go on.
    _Repair(
        "macro strip_thinking(",
        r"\{%- if message(\['tool_calls'\]|\.get\('tool_calls'\)) -%\}\s*\{%- for tool_call in",
        "{%- if message.get('tool_calls') and message['content'] is string -%}"
        "{{- strip_thinking(message['content']) -}}{%- set message = dict(message, content='') -%}{%- endif -%}",
    ),
    # DeepSeek-R1 opens a section of calls and of results only once, and drops the text of every later round.
    _Repair(
        "ns.is_output_first",
        r"\{%- set ns\.is_tool = false -%\}\{%- for tool in message\['tool_calls'\] %\}\{%- if not ns\.is_first %\}",
        _CLOSE_R1_RESULTS + "{%- set ns.is_first = false %}",
    ),
    _Repair("ns.is_output_first", r"\{%- set ns\.is_tool = false -%\}\{\{'<｜User｜>'", _CLOSE_R1_RESULTS),
)


def repaired(source: str) -> str:
    for repair in _REPAIRS:
        if repair.clue in source and (found := re.search(repair.before, source)):
            source = source[: found.start()] + repair.insertion + source[found.start() :]
    return source
