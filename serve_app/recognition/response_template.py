"""Reads the `response_template` of `tokenizer_config.json`, with which Transformers and vLLM parse a model's replies.

Its patterns are turned into sample calls, and the syntax is read off those as it is off a chat template's.
"""

import json
import re
from collections.abc import Collection, Iterable
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from deployments.families.base import Reasoning
from deployments.families.calls import BareArguments, Calls, PythonArguments
from deployments.families.spelling import spell_calls
from serve_app.recognition.calls import read_calls
from serve_app.recognition.pieces import Splitter, marker_tokens
from serve_app.recognition.turns import Call, Unreadable

_LONGEST_PATTERN = 2000

Field = dict[str, Any]


def _example(pattern: str, **groups: str) -> str:
    """A text that the pattern matches, with these values for its named groups. Free whitespace is one newline."""
    if len(pattern) > _LONGEST_PATTERN:
        raise Unreadable(f"it has a pattern of more than {_LONGEST_PATTERN} characters")
    parsed = _parser.parse(pattern)
    values = {number: groups.get(name, "0") for name, number in parsed.state.groupdict.items()}

    def written(items: Iterable[tuple[Any, Any]]) -> str:
        return "".join(one(operation.name, given) for operation, given in items)

    def one(operation: str, given: Any) -> str:
        match operation:
            case "LITERAL":
                return chr(given)
            case "SUBPATTERN":
                return values[given[0]] if given[0] in values else written(given[3])
            case "BRANCH":
                return written(given[1][0])
            case "IN":
                return written(given[:1])
            case "CATEGORY":
                return "\n" if given.name == "CATEGORY_SPACE" else "0"
            case "MAX_REPEAT" | "MIN_REPEAT":
                text = written(given[2])
                return text if given[0] or text.isspace() else ""
        return ""

    return written(parsed)


def _anchor(field: Field, side: str, **groups: str) -> str:
    if pattern := field.get(f"{side}_pattern"):
        return _example(pattern, **groups)
    literals = field.get(side) or ""
    return str(literals[0] if isinstance(literals, list) else literals)


def _envelope(field: Field, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """The object that the field's `transform` expects."""
    function = (field.get("transform") or {}).get("function")
    paths = function if isinstance(function, dict) else {}
    keys = [str(paths.get(key, key)).strip("{}").rpartition(".")[2] for key in ("name", "arguments")]
    return dict(zip(keys, (name, arguments), strict=True))


def _content(field: Field, calls: list[Call], is_named: bool) -> str:
    kind, options = field.get("content"), field.get("content_args") or {}
    arguments = calls[0][1]
    if kind == "python-call-list":
        listed = Calls(section=(("[",), ("]",)), opening=(), arguments=PythonArguments(), separator=", ")
        return spell_calls(listed, calls)
    if kind == "xml-inline":
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
        return "".join(f"\n{_example(options['tag_pattern'], key=k, value=v)}" for k, v in texts.items()) + "\n"
    if kind != "json":
        raise Unreadable(f"its calls hold {kind}, which is no form that a family can describe")
    if options.get("string_delims"):
        bare = Calls(opening=(), arguments=BareArguments(options["string_delims"][0][0]))
        return spell_calls(bare, [("", arguments)])
    envelopes = [_envelope(field, *call) for call in calls]
    return f"\n{json.dumps(arguments if is_named else envelopes if field.get('transform_each') else envelopes[0])}\n"


def _write(field: Field, calls: list[Call]) -> str:
    holds_all = field.get("transform_each") or field.get("content") == "python-call-list"
    texts = []
    for group in [calls] if holds_all else [[call] for call in calls[: None if field.get("repeats") else 1]]:
        opener = _anchor(field, "open", name=group[0][0]).lstrip()
        texts.append(opener + _content(field, group, group[0][0] in opener) + _anchor(field, "close").rstrip())
    return re.sub("\n+", "\n", "\n".join(texts))


def _reasoning(field: Field, added: Collection[str]) -> Reasoning:
    opener, closer = _anchor(field, "open").strip(), _anchor(field, "close").strip()
    for token in marker_tokens(added, opener)[:1]:
        if opener.removeprefix(token).isalpha():
            return Reasoning(token, closer, label=opener.removeprefix(token))
    return Reasoning(opener, closer)


def read_response_template(template: Any, added: Collection[str]) -> tuple[Calls, Reasoning | None]:
    try:
        fields = template["fields"]
        thinking = fields.get("reasoning_content") or fields.get("thinking") or fields.get("reasoning")
        splitter = Splitter(added, _write(fields["tool_calls"], [("f", {"a": "x"})]))
        calls = read_calls(lambda calls: _write(fields["tool_calls"], calls), splitter)
        return calls, _reasoning(thinking, added) if thinking else None
    except (KeyError, IndexError, TypeError, AttributeError, re.error) as error:
        raise Unreadable(f"it is not well formed: {error!r}") from None
