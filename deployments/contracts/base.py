"""The base classes of the contracts. They decide what a replica does with a field that a later release has added.

A field that has its default value is never sent. So a new field disturbs no older replica until a request uses it.
For this to hold, give a new field the default None or False, and never change an existing default.

The items of a reply, in `steps.py` and `events.py`, are sent as arrays, for speed. Add a field at the end, where an
older replica ignores it. If it must not be ignored, add a class instead, whose tag an older replica refuses.
"""

from msgspec import Struct


class Strict(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """For data that decides the reply. An unknown field refuses the call, and the error names the field."""


class Tolerant(Struct, omit_defaults=True):
    """For data that leaves the reply the same, such as a routing hint. An unknown field is ignored."""
