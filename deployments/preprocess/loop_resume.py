"""Renders a template while skipping the iterations that a conversation's last turn has rendered already.

`template_loops` says why that is exact, and adds the hooks that call this module.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, count
from operator import is_not
from typing import Any

from jinja2 import Undefined
from jinja2.utils import Namespace
from msgspec import Struct

_CHECKPOINTS = 16
"""A loop can be resumed at any of its last so many items."""
_ANY_INDEX = sys.maxsize
_SCALARS = frozenset([str, int, bool, type(None)])

Variables = dict[str, Any]


class _Checkpoint(Struct):
    """The state of a loop before one of its iterations."""

    position: int
    part_count: int
    """How many parts the loop had written."""
    reach: int
    """How many leading items of a list the iterations so far depend on."""
    namespaces: dict[str, Variables]


class LoopRecord(Struct):
    items: Sequence[Any]
    variables: Variables
    """As they were on entering the loop, with a copy of its attributes in place of each namespace."""
    lists: dict[str, list[Any]]
    """The variables that the loop only indexes."""
    first_part: int
    checkpoints: list[_Checkpoint]


class Rendered(Struct):
    parts: list[str]
    """The text, cut before each iteration of a resumable loop. None is empty."""
    loops: dict[int, LoopRecord]


def _same(a: Any, b: Any) -> bool:
    """Whether no template can tell two values apart. For `==`, 1 is True and the order of keys does not matter."""
    if a is b:
        return True
    if (kind := type(a)) is not type(b):
        return False
    if kind is dict:
        return _same(list(a), list(b)) and _same(list(a.values()), list(b.values()))
    if kind is list or kind is tuple:
        return len(a) == len(b) == _common_length(a, b)
    return a == b if kind in _SCALARS else repr(a) == repr(b) if kind is float else kind is Undefined


def _common_length(a: Sequence[Any], b: Sequence[Any]) -> int:
    # Most items of a history are the very same objects as in its last turn.
    others = compress(count(), map(is_not, a, b))
    return next((place for place in others if not _same(a[place], b[place])), min(len(a), len(b)))


def _is_data(value: Any) -> bool:
    """Whether a value can be shared between renderings, unlike a namespace, a generator or a macro."""
    if type(value) is dict:
        return all(map(_is_data, value.items()))
    if type(value) is list or type(value) is tuple:
        return all(map(_is_data, value))
    return isinstance(value, str | int | float | None | Undefined)


def _attributes(namespace: Namespace) -> Variables:
    attributes: Variables = namespace._Namespace__attrs
    return attributes


class _Loop:
    """One loop while it runs."""

    def __init__(self, output: "Rendering", items: Sequence[Any], whole: Variables, indexed: Variables) -> None:
        self._output = output
        lists = {name: value for name, value in indexed.items() if type(value) is list}
        variables = whole | {name: value for name, value in indexed.items() if name not in lists}
        self._namespaces = {name: _attributes(v) for name, v in variables.items() if type(v) is Namespace}
        for name, attributes in self._namespaces.items():
            aliases = [other for other, others in self._namespaces.items() if others is attributes]
            variables[name] = (Namespace, aliases, dict(attributes))
        self.record = LoopRecord(items, variables, lists, len(output.parts), [])
        self._list_ids = set(map(id, lists.values()))
        self._position = self._resumed_at = self._reach = 0

    def resume(self, last: LoopRecord, last_parts: list[str]) -> None:
        record = self.record
        if not last.checkpoints or not _same(last.variables, record.variables):
            return
        # The iteration before a checkpoint may have looked at the next item, so that must be the same too.
        common = _common_length(last.items, record.items)
        reach = min((_common_length(last.lists[name], new) for name, new in record.lists.items()), default=0)
        if usable := [point for point in last.checkpoints if point.position < common and point.reach <= reach]:
            *earlier, point = usable
            record.checkpoints += [p for p in earlier if p.position >= len(record.items) - _CHECKPOINTS]
            self._resumed_at, self._reach = point.position, point.reach
            self._output.parts += last_parts[last.first_part : last.first_part + point.part_count]
            for name, attributes in self._namespaces.items():
                attributes.clear()
                attributes.update(point.namespaces[name])

    def skips_item(self) -> bool:
        position = self._position
        self._position += 1
        if position < self._resumed_at:
            return True
        self._output.end_part()
        record = self.record
        if 0 < len(record.items) - position <= _CHECKPOINTS and _is_data(self._namespaces):
            namespaces = {name: dict(attributes) for name, attributes in self._namespaces.items()}
            part_count = len(self._output.parts) - record.first_part
            record.checkpoints.append(_Checkpoint(position, part_count, self._reach, namespaces))
        return False

    def note_index(self, container: Any, index: Any) -> Any:
        if id(container) in self._list_ids:
            self._reach = max(self._reach, index + 1 if type(index) is int and index >= 0 else _ANY_INDEX)
        return index


class Rendering:
    def __init__(self, last: Rendered | None) -> None:
        self.parts: list[str] = []
        self._last = last or Rendered([], {})
        self._loops: dict[int, LoopRecord] = {}
        self._pending: list[str] = []

    def collect(self, output: Iterable[str]) -> Rendered:
        """Run the template, whose hooks call this object between two pieces of its output."""
        for piece in output:
            self._pending.append(piece)
        self.end_part()
        return Rendered(self.parts, self._loops)

    def end_part(self) -> None:
        if part := "".join(self._pending):
            self.parts.append(part)
        self._pending.clear()

    def enter_loop(self, number: int, items: Any, whole: Variables, indexed: Variables) -> _Loop:
        self.end_part()
        # Anything else, such as a generator, cannot be read ahead. With no items on record, it is never resumed.
        loop = _Loop(self, items if type(items) is list or type(items) is range else (), whole, indexed)
        self._loops[number] = loop.record
        if last := self._last.loops.get(number):
            loop.resume(last, self._last.parts)
        return loop


HOOKS: dict[str, Callable[..., Any]] = {
    "_enter_loop": Rendering.enter_loop,
    "_skips_item": _Loop.skips_item,
    "_note_index": _Loop.note_index,
}
