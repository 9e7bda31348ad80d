"""Walks an SDK's request type, and compares it with the decisions in `tests/api/decisions.yaml`."""

from collections.abc import Iterable
from typing import Literal, get_args, get_origin

import yaml
from typing_extensions import get_type_hints, is_typeddict

from tests.support.server import ROOT

_ALL = yaml.safe_load((ROOT / "tests" / "api" / "decisions.yaml").read_text())


def decided(api, name, *decisions):
    """The fields of an object that have one of these decisions, or any if none is given."""
    entry = _ALL[api].get(name, {})
    return {word for decision in decisions or entry for word in entry.get(decision, "").split()}


def objects_in(annotation):
    if is_typeddict(annotation):
        return [annotation]
    return [found for argument in get_args(annotation) for found in objects_in(argument)]


def types_of(typed):
    kind = get_type_hints(typed).get("type")
    return [name for each in (kind, *get_args(kind)) if get_origin(each) is Literal for name in get_args(each)]


def undecided(api, typed, name="request", seen=None):
    """The fields and types that have no decision. Only what is honoured is looked into."""
    seen, missing = set() if seen is None else seen, set()
    for field, annotation in get_type_hints(typed).items():
        if field not in {"type", *decided(api, name), *decided(api, "anywhere")}:
            missing.add(f"{name}.{field}")
        for inner in objects_in(annotation) if field in decided(api, name, "honoured") else ():
            for kind in set(types_of(inner) or [field]) - decided(api, "types"):
                if kind not in _ALL[api]:
                    missing.add(f"{kind}: {' '.join(get_type_hints(inner))}")
                elif (inner, kind) not in seen:
                    seen.add((inner, kind))
                    missing |= undecided(api, inner, kind, seen)
    return missing


def example(annotation):
    """The smallest value of a type."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if is_typeddict(annotation):
        required = get_type_hints(annotation, include_extras=True)
        hints = get_type_hints(annotation).items()
        return {name: example(each) for name, each in hints if name == "type" or "Required[" in str(required[name])}
    if origin is Literal:
        return arguments[0]
    if isinstance(origin, type) and issubclass(origin, Iterable):
        return {} if origin is dict else []
    if arguments:
        return example(arguments[0])
    return {str: "{}", int: 1, float: 1.0, bool: True}.get(annotation, {})
