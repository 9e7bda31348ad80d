"""Translates `reasoning_effort` and the thinking switch into the variables that a model's template takes."""

from typing import Any

from deployments.contracts.model import Thinking
from deployments.contracts.request import Conversation
from deployments.model.loading import Model

SWITCHES = ("enable_thinking", "thinking")
_UNKNOWN = Thinking()


def _switch(thinking: Thinking, variables: dict[str, Any], is_on: bool) -> None:
    """Set the thinking switch under all its names. Where a level is the switch, one that is already on is kept."""
    variables |= dict.fromkeys(SWITCHES, is_on)
    if not is_on:
        variables |= thinking.off
        return
    for name, value in thinking.off.items():
        if variables.get(name) == value:
            del variables[name]
    variables |= thinking.on | variables


def _add(thinking: Thinking, variables: dict[str, Any], given: dict[str, Any]) -> None:
    """Templates read one of several switches, and clients send either of two."""
    for is_on in [given[name] for name in SWITCHES if isinstance(given.get(name), bool)][:1]:
        _switch(thinking, variables, is_on)
    variables |= given


def template_variables(model: Model, conversation: Conversation) -> dict[str, Any]:
    """Merge the operator's defaults, what `reasoning_effort` implies, and the request's variables. Later ones win."""
    thinking = model.spec.thinking or _UNKNOWN
    variables: dict[str, Any] = {}
    _add(thinking, variables, model.spec.chat_template_kwargs)
    if (effort := conversation.reasoning_effort) is not None:
        _switch(thinking, variables, effort != "none")
        variables[thinking.effort_variable or "reasoning_effort"] = thinking.levels.get(effort, effort)
    _add(thinking, variables, conversation.template_kwargs)
    return variables
