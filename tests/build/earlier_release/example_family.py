"""Harbour models.

<ponder>THOUGHT</ponder><call>f<args>{"a": "x"}</call>
"""

from deployments.families.base import Family, Reasoning
from deployments.families.calls import Calls

FAMILY = Family(
    name="harbour",
    clues=("<call>", "<args>"),
    end_tokens=("<|over|>",),
    call_tokens=("<call>", "<args>", "</call>"),
    reasoning=Reasoning("<ponder>", "</ponder>"),
    calls=Calls(opening=("<call>",), after_name=("<args>",), closing=("</call>",)),
)
