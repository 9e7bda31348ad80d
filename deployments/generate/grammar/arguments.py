"""Builds the grammar of a tool's arguments from a family's table, for the forms that xgrammar has no style for.

Where a schema says too little, or is too deep or too large to follow, a value may be any text up to its closer.
"""

import json
import re
from abc import ABC, abstractmethod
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

_MAX_DEPTH = 8
_MAX_VALUES = 2000
_ANY_KEY = regex(r"[A-Za-z0-9_.$@-]{1,64}")
_SPACE = regex(r"[ \n\t]{0,8}")
_CONTAINERS = {"object", "array"}
_PYTHON_WORDS = {"boolean": ("True", "False"), "null": ("None",)}


class _ArgumentGrammar(ABC):
    separator: Format

    def __init__(self, syntax: Calls, markers: MarkerFormats, is_loose: bool, any_order: bool) -> None:
        """With `is_loose` nothing was promised, so a template's own ways to write a value are allowed too."""
        self._syntax = syntax
        self._markers = markers
        self._is_loose = is_loose
        self._any_order = any_order
        self._values = 0

    @abstractmethod
    def build(self, schema: ValueSchema) -> Format: ...

    @abstractmethod
    def _member(self, key: str | None, schema: ValueSchema, depth: int) -> Format:
        """A key with its value. None stands for any key."""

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
        any_member = [self._member(None, ValueSchema(root, [others]), _MAX_DEPTH)] if others else []
        needed = set(required) & properties.keys() if isinstance(required, list) else set()
        if self._any_order or not needed:
            return self._series(either(*members, *any_member)) if members or any_member else text("")
        # Each member has the separator on the side of the first required one, so that each is written only once.
        first = next(place for place, key in enumerate(properties) if key in needed)
        after = zip(list(properties)[first + 1 :], members[first + 1 :], strict=True)
        return sequence(
            *(optional(sequence(member, self.separator)) for member in members[:first]),
            members[first],
            *(self._next(member) if key in needed else optional(self._next(member)) for key, member in after),
            *(repeated(self._next(member)) for member in any_member),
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
        if "pattern" in each:
            formats.append(regex(each["pattern"]))
        elif "maxLength" in each:
            formats.append(regex(f"[^{re.escape(closers[0][0])}]{{{each.get('minLength', 0)},{each['maxLength']}}}"))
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
        return sequence(_key(key), regex(": ?"), self._value(schema, depth))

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
        is_narrowed = any(each.keys() & {"pattern", "maxLength", "minLength"} for each in schema.alternatives)
        if "string" in allowed.types and not allowed.strings and (self._is_loose or not is_narrowed):
            options.append(regex(r"""'([^'\\]|\\[\\'"nrt])*'"""))
        if self._is_loose:
            options += _python_container(schema, closers)
            options += [sequence(text('"'), any_text(closers), text('"'))] if form.quotes_all else []
        return sequence(_key(key), text("="), either(*options))


_GRAMMARS: dict[type, type[_ArgumentGrammar]] = {TaggedArguments: _Tags, BareArguments: _Bare, PythonArguments: _Python}


def arguments_grammar(
    syntax: Calls, markers: MarkerFormats, schema: dict[str, Any], is_loose: bool, any_order: bool
) -> Format:
    return _GRAMMARS[type(syntax.arguments)](syntax, markers, is_loose, any_order).build(ValueSchema(schema))
