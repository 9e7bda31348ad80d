"""Builds the grammar of a tool's arguments from a family's table, where xgrammar's own would be wrong or missing.

xgrammar has no style for some forms. In the others it can free the order of properties only by letting the required
ones go missing, so Baton lays out the arguments and leaves each value to it.

Where a schema says too little, or is too deep or too large to follow, a value may be any text up to its closer.
"""

import json
import re
from abc import ABC, abstractmethod
from itertools import permutations
from typing import Any

from deployments.families.calls import KEY, BareArguments, Calls, PythonArguments, TaggedArguments
from deployments.families.value_types import ValueSchema, kind_of, listed_values
from deployments.generate.grammar.formats import (
    Format,
    MarkerFormats,
    any_text,
    either,
    json_value,
    optional,
    regex,
    repeated,
    sequence,
    text,
)
from deployments.generate.grammar.patterns import ANY_CHARACTER, WITH_ESCAPES

_MAX_DEPTH = 8
_MAX_VALUES = 2000
_MAX_REORDERED = 3
"""Up to this many required properties may come in any order. More keep the order in which the model was shown them."""
_MAX_COPIES = 100_000
"""How many characters of a schema's definitions may be repeated for its properties."""
_ANY_KEY = regex(r"""[^\s<>"=(){},][^\n<>"=(){},]{0,63}""")
_SPACE = regex(r"[ \n\t]{0,8}")
_JSON_SPACE = regex(r"[ \n\r\t]{0,20}")
_PLAIN_KEY = re.compile(r"\w{1,64}", re.ASCII)
_TEXT = "x-text"
_CONTAINERS = {"object", "array"}
_PYTHON_WORDS = {"boolean": ("True", "False"), "null": ("None",)}


class _ArgumentGrammar(ABC):
    separator: Format

    def __init__(self, syntax: Calls, markers: MarkerFormats, is_loose: bool) -> None:
        """With `is_loose` nothing was promised, so the order is free, and a template's own spellings are allowed."""
        self._syntax = syntax
        self._markers = markers
        self._is_loose = is_loose
        self._values = 0

    @abstractmethod
    def build(self, schema: ValueSchema) -> Format: ...

    @abstractmethod
    def _member(self, key: str | None, schema: ValueSchema, depth: int) -> Format:
        """A key with its value. None stands for any key."""

    def _other_member(self, listed: list[str], schema: ValueSchema) -> Format:
        return self._member(None, schema, _MAX_DEPTH)

    def _may_descend(self, depth: int) -> bool:
        self._values += 1
        return depth < _MAX_DEPTH and self._values < _MAX_VALUES

    def _members(self, schema: ValueSchema, depth: int) -> Format:
        holders = [each for each in schema.alternatives if isinstance(each.get("properties"), dict)]
        return either(*(self._members_of(holder, schema.root, depth) for holder in holders or [{}]))

    def _members_of(self, holder: dict[str, Any], root: dict[str, Any], depth: int) -> Format:
        properties, required = holder.get("properties", {}), holder.get("required")
        members = [self._member(key, ValueSchema(root, [value]), depth) for key, value in properties.items()]
        others = holder.get("additionalProperties", "properties" not in holder)
        any_member = [self._other_member(list(properties), ValueSchema(root, [others]))] if others else []
        needed = set(required) & properties.keys() if isinstance(required, list) else set()
        # Below the top, the order is not worth the copies that it would take to keep the required properties too.
        if not needed or (self._is_loose and depth):
            return self._series(either(*members, *any_member)) if members or any_member else text("")
        if self._is_loose:
            by_key = dict(zip(properties, members, strict=True))
            spare = [member for key, member in by_key.items() if key not in needed] + any_member
            return self._in_any_order([member for key, member in by_key.items() if key in needed], spare)
        # Each member has the separator on the side of the first required one, so that each is written only once.
        first = next(place for place, key in enumerate(properties) if key in needed)
        after = zip(list(properties)[first + 1 :], members[first + 1 :], strict=True)
        return sequence(
            *(optional(sequence(member, self.separator)) for member in members[:first]),
            members[first],
            *(self._next(member) if key in needed else optional(self._next(member)) for key, member in after),
            *(repeated(self._next(member)) for member in any_member),
        )

    def _in_any_order(self, needed: list[Format], spare: list[Format]) -> Format:
        """With a fixed order, a model that has skipped an optional property could never go back and write it."""
        more = repeated(self._next(either(*spare))) if spare else None
        if len(needed) * len(json.dumps(more)) > _MAX_COPIES:
            return self._series(either(*needed, *spare))
        orders = permutations(needed) if len(needed) <= _MAX_REORDERED else [tuple(needed)]
        return sequence(
            repeated(sequence(either(*spare), self.separator)) if spare else None,
            either(*(sequence(one, *(sequence(more, self._next(each)) for each in rest)) for one, *rest in orders)),
            more,
        )

    def _next(self, member: Format) -> Format:
        return sequence(self.separator, member)

    def _series(self, member: Format) -> Format:
        return optional(sequence(member, repeated(self._next(member))))


def _key(key: str | None) -> Format:
    return _ANY_KEY if key is None else text(key)


def _json(schema: ValueSchema, kinds: set[str]) -> list[Format]:
    """The schema's values of these types, as JSON or as Python's words."""
    wanted, narrowed = kinds & schema.allowed().types, []
    for each in schema.alternatives:
        if values := listed_values(each):
            narrowed += [{"const": value} for value in values if kind_of(value) in wanted]
        elif own := each.get("type"):
            narrowed += [each | {"type": kind} for kind in sorted(wanted) if kind in ([own] if own == kind else own)]
    if not wanted:
        return []
    whole = {
        "anyOf": narrowed or [{"type": kind, "items": {}, "additionalProperties": True} for kind in sorted(wanted)]
    }
    if '"$ref"' in json.dumps(whole):
        whole |= {key: schema.root[key] for key in ("$defs", "definitions") if key in schema.root}
    is_listed = any(map(listed_values, schema.alternatives))
    words = [text(word) for kind in sorted(wanted) if not is_listed for word in _PYTHON_WORDS.get(kind, ())]
    return [json_value(whole), *words]


def _raw_strings(schema: ValueSchema, closers: list[str]) -> list[Format]:
    """The schema's strings, written without quotes or escapes."""
    allowed = schema.allowed()
    if "string" not in allowed.types:
        return []
    plain = [each for each in schema.alternatives if "string" in each.get("type", "") and not listed_values(each)]
    formats = list(map(text, sorted(allowed.strings)))
    for each in plain or ([] if formats else [{}]):
        if _TEXT in each:
            formats.append(each[_TEXT])
        elif "pattern" in each and WITH_ESCAPES not in each["pattern"]:
            formats.append(regex(each["pattern"]))
        elif "maxLength" in each:
            formats.append(regex(rf"[\s\S]{{{each.get('minLength', 0)},{each['maxLength']}}}"))
        else:
            formats.append(any_text(closers))
    return formats


def _python_container(schema: ValueSchema, closers: list[str]) -> list[Format]:
    return [sequence(regex(r"[\[{]"), any_text(closers))] if schema.allowed().types & _CONTAINERS else []


class _Tags(_ArgumentGrammar):
    separator = _SPACE

    def build(self, schema: ValueSchema) -> Format:
        return sequence(_SPACE, self._members(schema, 0), _SPACE)

    def _member(self, key: str | None, schema: ValueSchema, depth: int) -> Format:
        form, pieces = self._syntax.arguments, self._markers.pieces
        assert isinstance(form, TaggedArguments)
        before, repeats, after = form.after_value.partition(KEY)
        closer = sequence(text(before), _key(key), text(after)) if repeats else pieces(form.after_value)
        ends = [form.closer(key) if key else before, *([form.frame + form.before_key] if form.frame else [])]
        frame, values = pieces(form.frame) if form.frame else None, []
        for marker, typing in (form.before_value or {"": "schema"}).items():
            kinds = schema.allowed().types
            if typing != "schema":
                kinds &= {"json": kinds - {"string"}, "number": {"number", "integer"}}.get(typing, {typing})
            if options := self._values_of(form, schema, kinds, ends, depth):
                values.append(sequence(sequence(_SPACE, pieces(marker)) if marker else None, frame, either(*options)))
        return sequence(pieces(form.before_key), _key(key), pieces(form.after_key), either(*values), frame, closer)

    def _values_of(
        self, form: TaggedArguments, schema: ValueSchema, kinds: set[str], ends: list[str], depth: int
    ) -> list[Format]:
        options = _raw_strings(schema, ends) if "string" in kinds else []
        if form.wrapper and options:
            opener, closer = form.wrapper
            options.append(sequence(text(opener), either(*_raw_strings(schema, [closer])), text(closer)))
        if not form.item_key:
            is_python = self._is_loose and form.literals == "python" and kinds & _CONTAINERS
            return options + _json(schema, kinds - {"string"}) + (_python_container(schema, ends) if is_python else [])
        options += _json(schema, kinds - {"string", *_CONTAINERS})
        if kinds & _CONTAINERS and ("string" in kinds or not self._may_descend(depth)):
            return [*options, any_text(list(self._syntax.closers[:1]))]
        if "object" in kinds:
            options.append(sequence(_SPACE, self._members(schema, depth + 1), _SPACE))
        if "array" in kinds:
            options.append(
                sequence(_SPACE, self._series(self._member(form.item_key, schema.item(), depth + 1)), _SPACE)
            )
        return options


class _Bare(_ArgumentGrammar):
    separator = regex(", ?")

    def build(self, schema: ValueSchema) -> Format:
        return sequence(text("{"), self._members(schema, 0), text("}"))

    def _member(self, key: str | None, schema: ValueSchema, depth: int) -> Format:
        form = self._syntax.arguments
        assert isinstance(form, BareArguments)
        quote = self._markers.pieces(form.quote)
        quoted = sequence(quote, any_text([form.quote]) if key is None else text(key), quote)
        return sequence(either(_key(key), quoted), regex(": ?"), self._value(schema, depth))

    def _value(self, schema: ValueSchema, depth: int) -> Format:
        form, kinds = self._syntax.arguments, schema.allowed().types
        assert isinstance(form, BareArguments)
        is_quoted = self._is_loose and form.quotes_all and not depth and "string" not in kinds
        strings = [any_text([form.quote])] if is_quoted else _raw_strings(schema, [form.quote])
        quote, options = self._markers.pieces(form.quote), _json(schema, kinds - {"string", *_CONTAINERS})
        if strings:
            options.append(sequence(quote, either(*strings), quote))
        if kinds & _CONTAINERS and ("string" in kinds or not self._may_descend(depth)):
            return either(*options, *_python_container(schema, list(self._syntax.closers[:1])))
        if "object" in kinds:
            options.append(sequence(text("{"), self._members(schema, depth + 1), text("}")))
        if "array" in kinds:
            options.append(sequence(text("["), self._series(self._value(schema.item(), depth + 1)), text("]")))
        return either(*options)


class _Python(_ArgumentGrammar):
    separator = regex(", ?")

    def build(self, schema: ValueSchema) -> Format:
        return sequence(text("("), self._members(schema, 0), text(")"))

    def _member(self, key: str | None, schema: ValueSchema, depth: int) -> Format:
        form, allowed, closers = self._syntax.arguments, schema.allowed(), list(self._syntax.closers[:1])
        assert isinstance(form, PythonArguments)
        options = _json(schema, allowed.types) + [text(repr(each)) for each in sorted(allowed.strings)]
        is_narrowed = any("pattern" in each for each in schema.alternatives)
        if "string" in allowed.types and not allowed.strings and (self._is_loose or not is_narrowed):
            options.append(regex(r"""'([^'\\]|\\[\\'"nrt])*'"""))
        if self._is_loose:
            options += _python_container(schema, closers)
            options += [sequence(text('"'), any_text(closers), text('"'))] if form.quotes_all else []
        return sequence(_key(key), text("="), either(*options))


def _own_schema(schema: ValueSchema) -> dict[str, Any]:
    return own if isinstance(own := schema.schemas[0], dict) else {}


def _with_definitions(part: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    return part | {"$defs": root["$defs"]} if "$defs" in root and '"$ref"' in json.dumps(part) else part


def _json_key_besides(listed: list[str]) -> Format:
    """Any other key, so that a listed one cannot get a value of another type."""

    def rest(keys: set[str]) -> str:
        firsts = sorted({key[0] for key in keys if key})
        deeper = [first + rest({key[1:] for key in keys if key[:1] == first}) for first in firsts]
        other = rf'(?:[^{"".join(firsts)}"\\\x00-\x1f]|\\["\\/bfnrtu]){ANY_CHARACTER}*"'
        return "(?:" + "|".join([other, *deeper, *['"'] * ("" not in keys)]) + ")"

    return regex('"' + rest({key for key in listed if _PLAIN_KEY.fullmatch(key)}))


class _Json(_ArgumentGrammar):
    separator = sequence(_JSON_SPACE, text(","), _JSON_SPACE)

    def build(self, schema: ValueSchema) -> Format:
        return sequence(text("{"), _JSON_SPACE, self._members(schema, 0), _JSON_SPACE, text("}"))

    def _member(self, key: str | None, schema: ValueSchema, depth: int) -> Format:
        return self._pair(text(json.dumps(key, ensure_ascii=False)), schema)

    def _other_member(self, listed: list[str], schema: ValueSchema) -> Format:
        return self._pair(_json_key_besides(listed), schema)

    def _pair(self, key: Format, schema: ValueSchema) -> Format:
        own = _own_schema(schema)
        if _TEXT in own:
            value = sequence(text('"'), own[_TEXT], text('"'))
        else:
            value = json_value(_with_definitions(own, schema.root)) | {"any_order": self._is_loose}
        return sequence(key, _JSON_SPACE, text(":"), _JSON_SPACE, value)


class _StyledTags(_Tags):
    """Tags for which xgrammar has a style. It gets each listed property as an object of its own."""

    def _member(self, key: str | None, schema: ValueSchema, depth: int) -> Format:
        form, own = self._syntax.arguments, _own_schema(schema)
        assert isinstance(form, TaggedArguments)
        if key is None or form.style is None or _TEXT in own:
            return super()._member(key, schema, depth)
        alone = {"type": "object", "properties": {key: own}, "required": [key], "additionalProperties": False}
        return json_value(_with_definitions(alone, schema.root), form.style) | {"any_order": self._is_loose}


def _builder(syntax: Calls, markers: MarkerFormats, is_loose: bool) -> _ArgumentGrammar:
    # Where a marker can be read both as a token and by its spelling, xgrammar follows only the spelling.
    spelled = MarkerFormats({})
    match form := syntax.arguments:
        case TaggedArguments():
            return _StyledTags(syntax, spelled if form.style else markers, is_loose)
        case BareArguments():
            return _Bare(syntax, spelled, is_loose)
        case PythonArguments():
            return _Python(syntax, markers, is_loose)
    return _Json(syntax, markers, is_loose)


def arguments_grammar(syntax: Calls, markers: MarkerFormats, schema: dict[str, Any], is_loose: bool) -> Format:
    """`schema` is from `SchemaAdapter.arguments`."""
    return _builder(syntax, markers, is_loose).build(ValueSchema(schema))


def is_cheap_to_lay_out(schema: dict[str, Any]) -> bool:
    """Each property that has a reference needs its own copy of the definitions."""
    own = json.dumps({key: value for key, value in schema.items() if key != "$defs"})
    return own.count('"$ref"') * len(json.dumps(schema.get("$defs"))) <= _MAX_COPIES


def raw_text_grammar(syntax: Calls, markers: MarkerFormats, content: Format) -> Format:
    """The arguments of a tool whose one parameter, `input`, is a string of this form."""
    schema = {"type": "object", "properties": {"input": {"type": "string", _TEXT: content}}, "required": ["input"]}
    return arguments_grammar(syntax, markers, schema, is_loose=False)
