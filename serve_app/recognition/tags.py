"""Reads the tags around a call's arguments off calls that differ in one key or value."""

import re
from collections.abc import Callable
from functools import reduce
from typing import Any

from deployments.families.calls import KEY, TaggedArguments, Typing
from serve_app.recognition.pieces import Splitter, common_end, common_start
from serve_app.recognition.turns import Unreadable

KEYS, VALUES = ("code", "note"), ("firstvalue", "othervalue")

WriteArguments = Callable[[dict[str, Any]], str]
"""Gives the text of a call with these arguments."""

_TYPED: dict[Typing, tuple[Any, str]] = {
    "number": (40417, "40417"),
    "boolean": (True, "[Tt]rue"),
    "object": ({KEYS[1]: VALUES[0]}, r"\{"),
    "array": ([VALUES[0]], r"\["),
    "null": (None, "null(?![\"'])|None"),
}
_AWKWARD = "a <b>\n& c"


def read_tags(before: str, rest: str, write: WriteArguments, splitter: Splitter) -> tuple[str, TaggedArguments]:
    """`before` is a call's text between the name and the first key, and `rest` begins at that key.

    Return what follows the name, and the form.
    """
    found = re.match(f"{KEYS[0]}(.*?){VALUES[0]}(.*?){KEYS[1]}\\1{VALUES[1]}", rest, re.DOTALL)
    if found is None:
        raise Unreadable("its arguments are in no form that a family can describe")
    opener, between = found[1], splitter.split(found[2].replace(KEYS[0], KEY))
    solid = next((at for at, piece in enumerate(between) if piece.strip()), 0)
    before_key = "".join(common_end(splitter.split(before), between[solid + 1 :])).lstrip()
    closer = "".join(between).removesuffix(before_key)
    if not (before_key and closer.strip() and opener.strip()):
        raise Unreadable("its arguments do not stand between tags")
    frame = space if closer.startswith(space := opener[len(opener.rstrip()) :]) else ""
    item_key = _item_key(write, opener, before_key)
    after_key, before_value = _value_openers(opener.rstrip(), {} if item_key else _typed_openers(write), splitter)
    is_python = f"['{VALUES[0]}']" in write({KEYS[0]: [VALUES[0]]})
    opened, closed = re.escape(KEYS[0] + opener), re.escape(closer.replace(KEY, KEYS[0]).rstrip())
    wrapped = re.search(rf"{opened}(\S+){re.escape(_AWKWARD)}(\S+?){closed}", write({KEYS[0]: _AWKWARD}))
    return before.removesuffix(before_key), TaggedArguments(
        before_key=before_key,
        after_key=after_key,
        before_value=before_value,
        after_value=closer.strip(),
        frame=frame,
        item_key=item_key,
        literals="python" if is_python else "json",
        wrapper=(wrapped[1], wrapped[2]) if wrapped else None,
    )


def _item_key(write: WriteArguments, opener: str, before_key: str) -> str | None:
    opened = re.escape(opener.rstrip())
    pattern = f"{KEYS[0]}{opened}\\s*{re.escape(before_key)}(\\w+){opened}\\s*{VALUES[0]}"
    return found[1] if (found := re.search(pattern, write({KEYS[0]: [VALUES[0]]}))) else None


def _typed_openers(write: WriteArguments) -> dict[Typing, str]:
    """What stands between a key and a value of each type but string."""
    openers: dict[Typing, str] = {}
    for typing, (value, beginning) in _TYPED.items():
        # The word for a value may also be the type's name in an attribute.
        pattern = f"{KEYS[0]}(.*?[^\"'=\\w])\\s*(?:{beginning})"
        if found := re.search(pattern, write({KEYS[0]: value}), re.DOTALL):
            openers[typing] = found[1].rstrip()
    return openers


def _value_openers(for_string: str, others: dict[Typing, str], splitter: Splitter) -> tuple[str, dict[str, Typing]]:
    """Split what follows a key into the key's closer and the markers that open a value."""
    first = splitter.split(for_string)[0]
    if others.get("number", for_string) == for_string:
        rest = for_string.removeprefix(first).strip()
        return first, {rest: "schema"} if rest else {}
    common = reduce(common_start, others.values(), for_string)
    after_key = first if common.startswith(first) else common.partition(" ")[0]
    if not after_key:
        raise Unreadable("nothing closes the key of an argument")
    markers: dict[str, Typing] = {}
    for typing, opener in others.items():
        marker = opener.removeprefix(after_key).strip()
        markers[marker] = "json" if marker in markers else typing
    return after_key, {for_string.removeprefix(after_key).strip(): "string", **markers}
