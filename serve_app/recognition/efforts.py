"""Finds the levels of reasoning that a chat template takes, and its thinking switch."""

import re
from typing import Any

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.model import Thinking
from deployments.model.loading import Model
from deployments.preprocess.capabilities import load_template
from deployments.preprocess.thinking import SWITCHES

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL = ("low", "medium", "high")
_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength", "reasoning_level", "thinking_level")
_WORDS_FOR_NONE = ("none", "no_think", "off")
_NONSENSE = "zzyzx"
_OTHER_SWITCHES: list[tuple[str, Any, Any]] = [
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_mode", "thinking", "chat"),
    ("thinking_budget", None, 0),
]
"""Each is a variable with its values for on and for off. None leaves it unset."""


class _Prompts:
    def __init__(self, model: Model) -> None:
        self._template = load_template(model, "default")[0]
        self.source = model.templates["default"]

    def with_(self, is_on: bool = True, /, **variables: Any) -> str | None:
        """None if the template refuses the variables."""
        variables |= {"messages": [{"role": "user", "content": "Hi"}], "add_generation_prompt": True}
        try:
            return self._template.render(dict.fromkeys(SWITCHES, is_on) | variables)
        except InvalidRequest:
            return None

    def quotes(self, word: str) -> bool:
        return f'"{word}"' in self.source or f"'{word}'" in self.source


def _levels(prompts: _Prompts, variable: str) -> dict[str, tuple[str, str]]:
    """The template's own levels by effort, each with its value and its prompt."""
    unknown = prompts.with_(**{variable: _NONSENSE})
    prints_any = unknown is not None and _NONSENSE in unknown.lower()
    levels: dict[str, tuple[str, str]] = {}
    for effort in _EFFORTS:
        for word in _WORDS_FOR_NONE if effort == "none" else (effort,):
            prompt = prompts.with_(**{variable: word})
            is_own = effort in _USUAL if prints_any else prompt != unknown
            if prompt is not None and (is_own or prompts.quotes(word)):
                levels.setdefault(effort, (word, prompt))
    # A template that passes over an unknown word in silence has one more level, which it does not name.
    if levels and unknown is not None and not prints_any and unknown not in [prompt for _, prompt in levels.values()]:
        for effort in [effort for effort in ("medium", "low") if effort not in levels][:1]:
            levels[effort] = (effort, unknown)
    return levels if len({prompt for _, prompt in levels.values()}) > 1 else {}


def _nearest(effort: str, own: list[str]) -> str:
    """Of two levels that are equally near, the higher one is taken."""
    return min(own, key=lambda other: (abs(_EFFORTS.index(other) - _EFFORTS.index(effort)), -_EFFORTS.index(other)))


def find_thinking(model: Model) -> Thinking | None:
    if "default" not in model.templates or model.is_rendered_by_library:
        return None
    prompts, on, off = _Prompts(model), {}, {}
    if prompts.with_(True) == prompts.with_(False):
        for name, enabled, disabled in _OTHER_SWITCHES:
            values = {} if enabled is None else {name: enabled}
            if prompts.with_(**{name: disabled}) not in (None, prompts.with_(**values)):
                on, off = values, {name: disabled}
                break
    for variable in (name for name in _VARIABLES if re.search(rf"\b{name}\b", prompts.source)):
        if not (levels := _levels(prompts, variable)):
            continue
        values = {effort: levels[_nearest(effort, list(levels))][0] for effort in _EFFORTS}
        if "none" in levels and prompts.with_(True) == prompts.with_(False):
            off |= {variable: values["none"]}
            on |= {variable: values["high"]} if prompts.with_() == levels["none"][1] else {}
        by_prompt = {levels[effort][1]: effort for effort in sorted(levels, key=_USUAL.__contains__)}
        distinct = tuple(effort for effort in _EFFORTS if effort in by_prompt.values())
        return Thinking(effort_variable=variable, levels=values, distinct=distinct, on=on, off=off)
    return Thinking(on=on, off=off) if off else None
