"""Translates `reasoning_effort` and the thinking switch into the variables that a model's template takes."""

from typing import Any

from deployments.contracts.model import Thinking
from deployments.contracts.request import Conversation
from deployments.model.loading import Model

SWITCHES = ("enable_thinking", "thinking")
_UNKNOWN = Thinking()


def _switched(thinking: Thinking, is_on: bool) -> dict[str, Any]:
    return dict.fromkeys(SWITCHES, is_on) | (thinking.on if is_on else thinking.off)


def _with_all_switches(thinking: Thinking, variables: dict[str, Any]) -> dict[str, Any]:
    """Copy the thinking switch to its other names. Templates read one of several, and clients send either of two."""
    given = [variables[name] for name in SWITCHES if isinstance(variables.get(name), bool)]
    return _switched(thinking, given[0]) | variables if given else variables


def template_variables(model: Model, conversation: Conversation) -> dict[str, Any]:
    """Merge the operator's defaults, what `reasoning_effort` implies, and the request's variables. Later ones win."""
    thinking = model.spec.thinking or _UNKNOWN
    variables = dict(_with_all_switches(thinking, model.spec.chat_template_kwargs))
    if (effort := conversation.reasoning_effort) is not None:
        variables |= _switched(thinking, effort != "none")
        variables[thinking.effort_variable or "reasoning_effort"] = thinking.levels.get(effort, effort)
    return variables | _with_all_switches(thinking, conversation.template_kwargs)
